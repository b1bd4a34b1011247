module github.com/reactor/reactor/interop

go 1.26.2

replace github.com/reactor/reactor => ../
