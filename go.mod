module github.com/reactor/reactor

go 1.26.2

require (
	github.com/google/go-cmp v0.7.0
	golang.org/x/sys v0.50.0
)
