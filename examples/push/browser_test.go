//go:build unix

package main

import (
	"bufio"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	gorilla "github.com/gorilla/websocket"
)

// A tab is a page in Chromium, driven by the DevTools protocol.
type tab struct {
	t       *testing.T
	browser *gorilla.Conn
	session string
	calls   int
}

func openTab(t *testing.T, url string) *tab {
	profile := must(os.MkdirTemp("", "chromium")) // t.TempDir would fail on files that are still being written.
	cmd := exec.Command(program(t, "chromium"), "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
		"--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--ignore-certificate-errors",
		"--user-data-dir="+profile, "--remote-debugging-port=0", "about:blank")
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox")
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stderr := bufio.NewScanner(must(cmd.StderrPipe()))
	equal(t, cmd.Start(), nil)
	kill := func() { syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	t.Cleanup(func() { kill(); cmd.Wait(); os.RemoveAll(profile) })
	defer time.AfterFunc(patience, kill).Stop()
	for !strings.HasPrefix(stderr.Text(), "DevTools listening on ") {
		if !stderr.Scan() {
			t.Fatal("Chromium ended")
		}
	}
	browser, _, err := gorilla.DefaultDialer.Dial(strings.Fields(stderr.Text())[3], nil)
	equal(t, err, nil)
	go func() {
		for stderr.Scan() {
		}
	}()
	t.Cleanup(func() { browser.Close() })
	p := &tab{t: t, browser: browser}
	target := p.call("Target.createTarget", map[string]any{"url": url})["targetId"]
	p.session = p.call("Target.attachToTarget", map[string]any{"targetId": target, "flatten": true})["sessionId"].(string)
	return p
}

func (p *tab) call(method string, params map[string]any) map[string]any {
	p.calls++
	request := map[string]any{"id": p.calls, "method": method, "params": params}
	if p.session != "" {
		request["sessionId"] = p.session
	}
	equal(p.t, p.browser.WriteJSON(request), nil)
	p.browser.SetReadDeadline(time.Now().Add(patience))
	for {
		var answer struct {
			ID     int
			Result map[string]any
		}
		if equal(p.t, p.browser.ReadJSON(&answer), nil); answer.ID == p.calls {
			return answer.Result
		}
	}
}

func (p *tab) eval(script string) string {
	result, _ := p.call("Runtime.evaluate", map[string]any{"expression": script})["result"].(map[string]any)
	return fmt.Sprint(result["value"])
}

func (p *tab) shows(selector, want string) {
	p.t.Helper()
	becomes(p.t, func() string { return p.eval(fmt.Sprintf("document.querySelector(%q)?.textContent", selector)) }, want)
}

func TestThePageSubscribesPublishesAndShowsText(t *testing.T) {
	eachScheme(t, func(t *testing.T, flags []string) {
		const markup = `<img src=x onerror="document.title='owned'"> é世`
		s := start(t, flags...)
		other, page := s.subscribe("a%26b"), openTab(t, s.url+"/")
		page.shows("#status", "Subscribed to lobby")
		page.eval(`document.querySelector("#topic").value = "a&b"; document.querySelector("#subscribe button").click()`)
		page.shows("#status", "Subscribed to a&b")

		page.eval(fmt.Sprintf(`document.querySelector("#message").value = %q; document.querySelector("#send").click()`, markup))
		other.expect(gorilla.TextMessage, markup)
		page.shows("#messages li", markup)
		equal(t, page.eval(`document.title + document.images.length`), "push0")
		equal(t, other.WriteMessage(gorilla.BinaryMessage, make([]byte, 3)), nil)
		page.shows("#messages li", "(3 bytes of binary data)")

		other.Close()
		go s.stop()
		page.shows("#status", "Closed (1001). Subscribe to try again.")
	})
}

func TestThePageSendsTheTokenInItsField(t *testing.T) {
	const send = `document.querySelector("#message").value = %q; document.querySelector("#send").click()`
	s := start(t, "-token", "a+b&c")
	other, page := s.subscribe("lobby"), openTab(t, s.url+"/")
	page.shows("#status", "Subscribed to lobby")
	page.eval(fmt.Sprintf(send, "forbidden"))
	page.shows("#status", "Closed (1008). To publish, enter the token and subscribe again.")
	page.eval(`document.querySelector("#token").value = "a+b&c"; document.querySelector("#subscribe button").click()`)
	page.shows("#status", "Subscribed to lobby")
	page.eval(fmt.Sprintf(send, "allowed"))
	other.expect(gorilla.TextMessage, "allowed")
	other.Close()
}

func TestThePageWorksByEventStream(t *testing.T) {
	const send = `document.querySelector("#message").value = %q; document.querySelector("#send").click()`
	eachScheme(t, func(t *testing.T, flags []string) {
		const markup = ` <img src=x onerror="document.title='owned'"> é世`
		s := start(t, append(flags, "-token", "a+b&c")...)
		other, page := s.subscribe("a%26b", "Authorization", "Bearer a+b&c"), openTab(t, s.url+"/?via=events")
		page.shows("#status", "Subscribed to lobby")
		page.eval(fmt.Sprintf(send, "forbidden"))
		page.shows("#status", "Refused (401). To publish, enter the token and subscribe again.")
		page.eval(`document.querySelector("#topic").value = "a&b"; document.querySelector("#token").value = "a+b&c"; document.querySelector("#subscribe button").click()`)
		page.shows("#status", "Subscribed to a&b")
		becomes(t, func() int { return s.figures().Topics }, 1)
		equal(t, s.figures().Reactor.Bridged, int64(len(flags)/4)) // Under TLS, Chromium uses HTTP/2.

		page.eval(fmt.Sprintf(send, markup))
		other.expect(gorilla.TextMessage, markup)
		page.shows("#messages li", markup)
		equal(t, page.eval(`document.title + document.images.length`), "push0")
		equal(t, other.WriteMessage(gorilla.TextMessage, []byte("two\n\nlines\n")), nil)
		page.shows("#messages li", "two\n\nlines\n")
		equal(t, other.WriteMessage(gorilla.BinaryMessage, make([]byte, 4)), nil)
		page.shows("#messages li", "(4 bytes of binary data)")

		other.Close()
		equal(t, s.stop(), nil)
		page.shows("#status", "Messages may have been missed. Reconnecting…")
	})
}

func TestOnlyAListedSitesPageCanReadAStreamAndPublish(t *testing.T) {
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<p>loaded</p>") }))
	defer site.Close()
	page := openTab(t, site.URL)
	page.shows("p", "loaded")
	for _, tc := range []struct{ origins, want string }{{site.URL, "open 204 hello"}, {"https://other.test", "refused"}} {
		s := start(t, "-origins", tc.origins, "-token", "sesame")
		page.eval(fmt.Sprintf(`{
			const server = %q, show = text => document.querySelector("p").textContent = text;
			const source = new EventSource(server + "/events?topic=a"), message = new Promise(got => source.onmessage = got);
			source.onerror = () => show("refused");
			source.onopen = async () => {
				const response = await fetch(server + "/publish?topic=a", {method: "POST", body: "hello", headers: {Authorization: "Bearer sesame"}});
				show("open " + response.status + " " + (await message).data);
				source.close();
			};
		}`, s.url))
		page.shows("p", tc.want)
	}
}

func TestThePageReconnectsAfterAGapAndSaysSo(t *testing.T) {
	for via, class := range map[string]string{"ws": "WebSocket", "events": "EventSource"} {
		t.Run(via, func(t *testing.T) {
			addr := freeAddress()
			startRedis(t, addr)
			l := newLink(t, "redis", addr)
			s := l.spawn(t)
			page := openTab(t, s.url+"/?via="+via)
			page.shows("#status", "Subscribed to lobby")
			s.publish("lobby", "before")
			page.shows("#messages li", "before")

			page.eval(fmt.Sprintf(`var attempts = 0; %s = class extends %[1]s { constructor(url) { super(url); attempts++; } }`, class))
			l.cut()
			page.shows("#status", "Messages may have been missed. Reconnecting…")
			becomes(t, func() string { return page.eval("attempts > 1") }, "true") // A refusal does not stop it.
			l.down.Store(false)
			page.shows("#status", "Reconnected to lobby. Messages may have been missed.")
			s.publish("lobby", "after")
			page.shows("#messages", "after(messages may be missing here)before")
		})
	}
}
