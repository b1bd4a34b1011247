//go:build unix

package websockets

import (
	"context"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
)

func TestNodeWS(t *testing.T) {
	need(t, "node", "node_modules/ws")
	eachServer(t, func(t *testing.T, s *server) {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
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
	need(t, "chromium")
	eachServer(t, func(t *testing.T, s *server) {
		profile, err := os.MkdirTemp("", "chromium") // t.TempDir would fail on files that are still being written.
		check(t, err)
		cmd := exec.Command("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
			"--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server",
			"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--ignore-certificate-errors",
			"--user-data-dir="+profile, "--remote-debugging-port=0", fmt.Sprint(s.URL, "/files/page.html#", s.compress))
		if os.Geteuid() == 0 {
			cmd.Args = append(cmd.Args, "--no-sandbox")
		}
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		check(t, cmd.Start())
		t.Cleanup(func() {
			syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
			cmd.Wait()
			os.RemoveAll(profile)
		})
		if report := receive(t, s.report); report != "done" {
			t.Fatal(report)
		}
	})
}
