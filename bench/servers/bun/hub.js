// A WebSocket hub on Bun's built-in uWebSockets, with its own pub/sub.
const file = flag => Bun.file(process.argv[process.argv.indexOf(flag) + 1]);
const server = Bun.serve({
  hostname: "127.0.0.1",
  port: 0,
  tls: process.argv.includes("-cert") ? { cert: file("-cert"), key: file("-key") } : undefined,
  fetch(request, server) { server.upgrade(request); },
  websocket: {
    idleTimeout: 0,
    open(ws) { ws.subscribe("t"); },
    message(ws, message) { server.publish("t", message); },
  },
});
console.log(`listening on 127.0.0.1:${server.port}`);
