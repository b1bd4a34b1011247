// Package websockets tests reactor's WebSocket server against real clients: gorilla,
// coder/websocket, Node's ws and Chromium. Each runs one scenario over ws, over wss and over
// bridged wss, with and without compression. Chromium also joins the README's room. Node's
// test needs npm ci in this directory.
package websockets
