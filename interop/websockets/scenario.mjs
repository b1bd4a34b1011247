// The scenario for clients that have the browser's WebSocket API. server_test.go describes
// the server. It throws at the first thing that is wrong.
export async function run(newWebSocket, url, compressed) {
  const dial = async (path) => {
    const ws = newWebSocket(url + path, ["first", "third", "second"]);
    ws.binaryType = "arraybuffer";
    const events = [];
    let wake = () => {};
    ws.onopen = ws.onmessage = ws.onclose = ws.onerror = (event) => {
      events.push(event);
      wake();
    };
    ws.next = async (type) => {
      while (events.length === 0) await new Promise((resolve) => (wake = resolve));
      same(events[0].type, type, `${path}: the event`);
      return events.shift();
    };
    ws.closesWith = async (code, reason) => {
      const event = await ws.next("close");
      same(`${event.code} ${event.reason} ${event.wasClean}`, `${code} ${reason} true`, `${path}: the close`);
    };
    await ws.next("open");
    return ws;
  };

  let seed = 1;
  const noise = Uint8Array.from({ length: 70000 }, () => (seed = (seed * 48271) % 2147483647) >> 8);
  for (const path of ["/echo", "/group"]) {
    const ws = await dial(path);
    same(ws.protocol, "second", "the subprotocol");
    same(ws.extensions.includes("permessage-deflate"), compressed, "compression");
    for (const repeats of [0, 1, 20, 200, 200, 10000, 65000]) {
      const message = "größe 世🙂".repeat(repeats);
      ws.send(message);
      same((await ws.next("message")).data, message, `${repeats} repeats`);
    }
    for (const size of [0, 125, 126, 65535, 65536, 70000]) {
      const message = noise.slice(0, size);
      ws.send(message);
      same(new Uint8Array((await ws.next("message")).data).join(), message.join(), `${size} bytes`);
    }
    ws.close(4001, "adiós");
    await ws.closesWith(4001, "adiós");
  }
  for (const [path, code, reason] of [["/refuse", 4000, "refusé"], ["/fail", 1011, ""]]) {
    const ws = await dial(path);
    ws.send("hello");
    await ws.closesWith(code, reason);
  }
  const ws = await dial("/quiet");
  same((await ws.next("message")).data, "answered", "the heartbeat");
  ws.close();
  await ws.closesWith(1000, "");
}

function same(got, want, what) {
  if (got !== want) throw new Error(`${what}: got ${String(got).slice(0, 80)}, want ${String(want).slice(0, 80)}`);
}
