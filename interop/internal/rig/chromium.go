//go:build unix

package rig

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/gorilla/websocket"
)

// InChromium opens page in a new Chromium, and evaluates a JavaScript expression there, so
// that the script has the page's origin. It returns the string that the expression gives or
// promises, and ends the test if the expression throws.
func InChromium(t *testing.T, page, expression string) string {
	t.Helper()
	tab := openTab(t)
	Check(t, tab.WriteJSON(command{1, "Page.enable", nil}))
	for {
		var m struct {
			ID     int
			Method string
			Error  json.RawMessage
			Params struct{ Frame struct{ URL string } }
			Result struct {
				ErrorText        string
				ExceptionDetails json.RawMessage
				Result           struct{ Value string }
			}
		}
		Check(t, tab.ReadJSON(&m))
		switch {
		case m.Error != nil || m.Result.ErrorText != "" || m.Result.ExceptionDetails != nil:
			t.Fatalf("Chromium at %s: %s%s%s", page, m.Error, m.Result.ErrorText, m.Result.ExceptionDetails)
		case m.ID == 1:
			Check(t, tab.WriteJSON(command{2, "Page.navigate", object{"url": page}}))
		case m.Method == "Page.frameNavigated" && m.Params.Frame.URL == page:
			Check(t, tab.WriteJSON(command{3, "Runtime.evaluate", object{"expression": expression, "awaitPromise": true}}))
		case m.ID == 3:
			return m.Result.Result.Value
		}
	}
}

// A command is a request of the DevTools protocol.
type command struct {
	ID     int    `json:"id"`
	Method string `json:"method"`
	Params object `json:"params,omitempty"`
}

type object = map[string]any

// openTab starts Chromium, and returns the DevTools connection of an empty tab.
func openTab(t *testing.T) *websocket.Conn {
	path := Need(t, "chromium")
	profile := Must(os.MkdirTemp("", "chromium")) // t.TempDir would fail on files that are still being written.
	t.Cleanup(func() { os.RemoveAll(profile) })
	cmd := exec.Command(path, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
		"--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--ignore-certificate-errors",
		"--user-data-dir="+profile, "--remote-debugging-port=0", "about:blank")
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox")
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	output := Start(t, cmd)
	t.Cleanup(func() { syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }) // and its children

	url := "http://" + output.Await(t, `DevTools listening on ws://(127\.0\.0\.1:\d+)/`) + "/json/new"
	response, err := (&http.Client{Timeout: Patience}).Do(Must(http.NewRequest(http.MethodPut, url, nil)))
	Check(t, err)
	defer response.Body.Close()
	var target struct{ WebSocketDebuggerURL string }
	Check(t, json.NewDecoder(response.Body).Decode(&target))
	tab, _, err := websocket.DefaultDialer.Dial(target.WebSocketDebuggerURL, nil)
	Check(t, err)
	t.Cleanup(func() { tab.Close() })
	tab.SetReadDeadline(time.Now().Add(Patience))
	return tab
}
