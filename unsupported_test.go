//go:build !unix

package reactor_test

import (
	"errors"
	"testing"

	"github.com/reactor/reactor"
)

func TestConstructorsAreUnsupported(t *testing.T) {
	if _, err := reactor.New(); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("New: %v", err)
	}
	if _, err := reactor.NewLoop(); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("NewLoop: %v", err)
	}
}
