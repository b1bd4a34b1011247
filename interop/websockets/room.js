// Two sockets join the README's room and talk at once. Each must get all that both said, with
// each sender's messages in order. It throws at the first thing that is wrong.
(async () => {
  // The sizes lie around the steps of a frame's length field, and go up to the message limit.
  const sizes = [1, 100, 300, 125, 126, 65535, 65536, 1 << 20, 2];
  let seed = 1;
  const noise = () => (seed = (seed * 48271) % 2147483647) >> 8;
  // A message begins with its sender's number. Text shrinks when it is compressed, and noise does not.
  const said = [0, 1].map((sender) =>
    sizes.flatMap((size) => [
      sender + "größe 世🙂".repeat((size - 1) / 15) + "x".repeat((size - 1) % 15),
      Uint8Array.from({ length: size }, (_, i) => (i === 0 ? sender : noise())),
    ]),
  );

  const join = () =>
    new Promise((resolve, reject) => {
      const ws = new WebSocket(`wss://${location.host}/chat`);
      ws.binaryType = "arraybuffer";
      ws.onopen = () => resolve(ws);
      ws.onclose = (event) => reject(new Error(`could not join: ${event.code}`));
    });
  const hearAll = (ws) =>
    new Promise((resolve, reject) => {
      const heard = [0, 0];
      ws.onclose = (event) => reject(new Error(`closed with ${event.code} after ${heard} messages`));
      ws.onmessage = ({ data }) => {
        const got = typeof data === "string" ? data : new Uint8Array(data);
        const want = said[got[0]]?.[heard[got[0]]++];
        if (typeof got !== typeof want || String(got) !== String(want)) {
          reject(new Error(`after ${heard} messages: got ${got.slice(0, 20)} (${got.length}), want ${want?.slice(0, 20)} (${want?.length})`));
        } else if (heard[0] + heard[1] === 2 * said[0].length) {
          resolve(heard[0] + heard[1]);
        }
      };
    });
  const leave = (ws) =>
    new Promise((resolve, reject) => {
      ws.onclose = (event) => (event.wasClean && event.code === 1000 ? resolve() : reject(new Error(`left with ${event.code}`)));
      ws.close(1000);
    });

  const sockets = await Promise.all([join(), join()]);
  if (!sockets.every((ws) => ws.extensions.includes("permessage-deflate"))) throw new Error("no compression was agreed");
  const hearing = Promise.all(sockets.map(hearAll));
  said[0].forEach((_, i) => sockets.forEach((ws, sender) => ws.send(said[sender][i])));
  const [count] = await hearing;
  await Promise.all(sockets.map(leave));
  return `each socket got ${count} messages`;
})();
