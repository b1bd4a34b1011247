// This is the peer that peers_test.go describes, on Node's ws.
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { WebSocketServer } from "ws";

const [compress, cert, key] = process.argv.slice(2);
const server = cert ? https.createServer({ cert: readFileSync(cert), key: readFileSync(key) }) : http.createServer();
const sockets = new WebSocketServer({ server, perMessageDeflate: compress === "true", handleProtocols: offered => offered.has("second") && "second" });
sockets.on("connection", ws => {
  ws.send("welcome");
  ws.on("ping", () => console.log("pinged"));
  ws.on("pong", data => console.log(`pong ${data}`));
  ws.on("close", (code, reason) => console.log(`closed ${code} ${reason}`));
  ws.on("message", (data, binary) => {
    const [verb, code, reason] = binary ? [] : data.toString().split(" ", 3);
    if (verb === "ping") ws.ping("größe");
    else if (verb === "close") ws.close(Number(code), reason);
    else ws.send(data, { binary });
  });
});
server.listen(0, "127.0.0.1", () => console.log(`listening on ${cert ? "wss" : "ws"}://127.0.0.1:${server.address().port}`));
