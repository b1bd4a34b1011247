// node client.mjs ENDPOINT json|protobuf TOKEN
//
// Subscribes to the channel "numbers" with npm's centrifuge, for clients_test.go. It prints
// each message, and "subscribed" or "lost" each time that it subscribes.
import WebSocket from "ws";

const [endpoint, format, token] = process.argv.slice(2);
const { Centrifuge } = await import(format === "json" ? "centrifuge" : "centrifuge/build/protobuf");
const client = new Centrifuge(endpoint, { token, websocket: WebSocket, minReconnectDelay: 20, maxReconnectDelay: 200 });
client.on("disconnected", ({ code, reason }) => console.log("disconnected", code, reason));

const numbers = client.newSubscription("numbers");
numbers.on("subscribed", ({ wasRecovering, recovered }) => console.log(wasRecovering && !recovered ? "lost" : "subscribed"));
numbers.on("publication", ({ data }) => console.log(format === "json" ? String(data) : new TextDecoder().decode(data)));
numbers.subscribe();
client.connect();
