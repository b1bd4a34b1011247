module github.com/reactor/reactor/interop

go 1.26.2

replace github.com/reactor/reactor => ../

require (
	github.com/coder/websocket v1.8.17
	github.com/gorilla/websocket v1.5.3
	github.com/reactor/reactor v0.0.0-00010101000000-000000000000
)

require golang.org/x/sys v0.50.0 // indirect
