//go:build unix

package websockets

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/reactor/reactor/interop/internal/rig"
)

func TestTheReadmesRoomInChromium(t *testing.T) {
	rig.Need(t, "chromium")
	// The room has no page, but its 404 gives the script the room's origin.
	got := rig.InChromium(t, "https://"+startReadmesRoom(t)+"/", string(rig.Must(os.ReadFile("room.js"))))
	if want := "each socket got 36 messages"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// startReadmesRoom builds the README's first listing, runs it on a free port, and returns its address.
func startReadmesRoom(t *testing.T) string {
	listing := rig.Listings("README.md")[0]
	before, after, found := strings.Cut(listing, `"127.0.0.1:7443"`)
	if !found {
		t.Fatalf("this listing does not listen on 127.0.0.1:7443:\n%s", listing)
	}
	dir := t.TempDir()
	source, program := filepath.Join(dir, "main.go"), filepath.Join(dir, "room")
	rig.Check(t, os.WriteFile(source, []byte(before+`"127.0.0.1:0"`+after), 0o600))
	rig.WriteCertificate(t, dir)
	if out, err := exec.Command("go", "build", "-o", program, source).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	room := exec.Command(program)
	room.Dir = dir
	return rig.Start(t, room).Await(t, `listening on (\S+)\n`)
}
