// Package websockets tests reactor's WebSocket server against real clients: gorilla,
// coder/websocket, Node's ws and Chromium. Each runs one scenario over ws, over wss and over
// bridged wss, with and without compression. Chromium also joins the README's room.
//
// Reactor's client talks to the servers of the first three, and goes through an HTTP proxy.
// Node's tests need npm ci in this directory.
package websockets
