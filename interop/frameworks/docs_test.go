//go:build unix

package frameworks

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/reactor/reactor/interop/internal/rig"
)

// The root module cannot check this page, since it does not require the frameworks.
func TestCodeInTheDocsCompiles(t *testing.T) {
	listings := rig.Listings("docs/frameworks.md")
	if len(listings) != 4 {
		t.Errorf("got %d listings, want those of gin, echo, chi and httptest", len(listings))
	}
	for _, listing := range listings {
		name := filepath.Join(t.TempDir(), "listing.go")
		rig.Check(t, os.WriteFile(name, []byte(listing), 0o600))
		if out, err := exec.Command("go", "vet", name).CombinedOutput(); err != nil {
			t.Errorf("%v: %s\n%s", err, out, listing)
		}
	}
}
