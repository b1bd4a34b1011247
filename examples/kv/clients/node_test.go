//go:build unix

package clients

import (
	"net"
	"os"
	"os/exec"
	"testing"
)

func TestNodeRedis(t *testing.T) { runScript(t, "node-redis.mjs") }
func TestIORedis(t *testing.T)   { runScript(t, "ioredis.mjs") }

// runScript runs a script that checks its own replies. Its only output is the word
// at its end, so anything more is a failure or a client's warning.
func runScript(t *testing.T, script string) {
	_, err := exec.LookPath("node")
	if err == nil {
		_, err = os.Stat("node_modules")
	}
	if err != nil {
		if os.Getenv("CI") == "true" {
			t.Fatalf("CI needs node and npm ci: %v", err)
		}
		t.Skipf("this test needs node and npm ci: %v", err)
	}
	host, port, _ := net.SplitHostPort(start(t))
	out, err := command(t, "node", script, host, port).CombinedOutput()
	if err != nil || string(out) != "done\n" {
		t.Errorf("%s: error %v, want none; output, where only \"done\" is wanted:\n%s", script, err, out)
	}
}
