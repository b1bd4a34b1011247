// Package websockets tests reactor's WebSocket server against real clients: gorilla,
// coder/websocket, Node's ws and Chromium. Each runs one scenario over ws and wss, with
// and without compression. Node's test needs npm ci in this directory.
package websockets
