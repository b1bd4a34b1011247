// Package interop holds only tests. They run package reactor against
// other people's clients, libraries and programs, and it is a separate module so
// that those do not become requirements of reactor.
//
// Run them with
//
//	.ci/run interop
//
// which installs what they need. Under a plain go test, a test whose program is
// missing is skipped.
package interop
