module github.com/reactor/reactor/interop

go 1.26.2

replace github.com/reactor/reactor => ../

require (
	github.com/coder/websocket v1.8.17
	github.com/eclipse/paho.mqtt.golang v1.5.2
	github.com/gorilla/websocket v1.5.3
	github.com/reactor/reactor v0.0.0-00010101000000-000000000000
	golang.org/x/net v0.65.0
)

require golang.org/x/sys v0.51.0 // indirect
