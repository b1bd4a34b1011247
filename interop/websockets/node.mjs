import WebSocket from "ws";
import { run } from "./scenario.mjs";

const [url, compressed, ca] = process.argv.slice(2);
await run((url, protocols) => new WebSocket(url, protocols, { ca }), url, compressed === "true");
console.log("done");
