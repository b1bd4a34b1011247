//go:build unix

package websockets

import (
	"context"
	"encoding/pem"
	"fmt"
	"os/exec"
	"testing"

	"github.com/reactor/reactor/interop/internal/rig"
)

func TestNodeWS(t *testing.T) {
	rig.Need(t, "node", "node_modules/ws")
	eachServer(t, func(t *testing.T, s *server) {
		ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
		defer cancel()
		cmd := exec.CommandContext(ctx, "node", "node.mjs", s.wsURL(), fmt.Sprint(s.compress))
		if s.TLS != nil {
			cmd.Args = append(cmd.Args, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw})))
		}
		if out, err := cmd.CombinedOutput(); err != nil || string(out) != "done\n" {
			t.Fatalf("got the error %v and this output, want only \"done\":\n%s", err, out)
		}
	})
}

func TestChromium(t *testing.T) {
	rig.Need(t, "chromium")
	eachServer(t, func(t *testing.T, s *server) {
		script := fmt.Sprintf(`import("/files/scenario.mjs")
			.then(({ run }) => run((url, protocols) => new WebSocket(url, protocols), %q, %v))
			.then(() => "done")`, s.wsURL(), s.compress)
		if got := rig.InChromium(t, s.URL+"/files/", script); got != "done" {
			t.Fatalf("got %q, want done", got)
		}
	})
}
