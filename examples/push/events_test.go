//go:build unix

package main

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"testing"

	gorilla "github.com/gorilla/websocket"
)

// eachProtocol runs f with each way in which a stream can be carried.
func eachProtocol(t *testing.T, f func(t *testing.T, flags []string, major int)) {
	t.Run("http", func(t *testing.T) { f(t, nil, 1) })
	t.Run("https", func(t *testing.T) { f(t, withTLS(t), 1) })
	t.Run("h2", func(t *testing.T) { f(t, withTLS(t), 2) })
}

// A stream is a client of /events, on a connection of its own.
type stream struct {
	t     *testing.T
	lines *bufio.Reader
	io.Closer
}

func (s *instance) stream(topic string, major int) stream {
	s.t.Helper()
	transport := &http.Transport{
		TLSClientConfig: s.tls.Clone(), ForceAttemptHTTP2: major == 2,
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}, // A client that does not read soon holds the server up.
	}
	response := must((&http.Client{Timeout: patience, Transport: transport}).Get(s.url + "/events?topic=" + topic))
	s.t.Cleanup(func() { response.Body.Close(); transport.CloseIdleConnections() })
	equal(s.t, fmt.Sprint(response.ProtoMajor, response.StatusCode, response.Header["Content-Type"]), fmt.Sprint(major, " 200 [text/event-stream]"))
	return stream{s.t, bufio.NewReader(response.Body), response.Body}
}

// next returns the lines of the next event, without any comments.
func (c stream) next() (event string, err error) {
	for {
		line, err := c.lines.ReadString('\n')
		if err != nil {
			return event + line, err
		} else if line == "\n" && event != "" {
			return event, nil
		} else if line != "\n" && line[0] != ':' {
			event += line
		}
	}
}

func (c stream) expectEvent(want string, wantErr error) {
	c.t.Helper()
	if got, err := c.next(); got != want || err != wantErr {
		c.t.Fatalf("got %.60q, %v; want %.60q, %v", got, err, want, wantErr)
	}
}

func (c stream) expect(line string) { c.t.Helper(); c.expectEvent("data: "+line+"\n", nil) }
func (c stream) expectEnd()         { c.t.Helper(); c.expectEvent("", io.EOF) }

func TestAStreamGetsWhatItsTopicsWebSocketsGet(t *testing.T) {
	eachProtocol(t, func(t *testing.T, flags []string, major int) {
		s, largest := start(t, flags...), strings.Repeat("é", maxMessage/2)
		c, other, socket := s.stream("a", major), s.stream("other", major), s.subscribe("a")
		for _, message := range []string{"", " hello", largest} {
			s.publish("a", message)
			equal(t, socket.WriteMessage(gorilla.BinaryMessage, []byte(message)), nil)
			c.expect(message)
			c.expectEvent("event: binary\ndata: "+base64.StdEncoding.EncodeToString([]byte(message))+"\n", nil)
			socket.expect(gorilla.TextMessage, message)
			socket.expect(gorilla.BinaryMessage, message)
		}
		s.publish("a", "one\n\nevent: forged")
		c.expectEvent("data: one\ndata: \ndata: event: forged\n", nil)
		s.publish("other", "the first")
		other.expect("the first")
		equal(t, s.figures().Reactor.Bridged, int64(2*(major-1)))

		c.Close()
		other.Close()
		socket.Close()
		becomes(t, func() int { return s.figures().Topics }, 0)
	})
}

func TestAStreamNeedsNoToken(t *testing.T) {
	s := start(t, "-token", "sesame")
	c := s.stream("a", 1)
	equal(t, s.status("POST", "/publish?topic=a", "forbidden", "Content-Type", "text/plain"), 401)
	equal(t, s.status("POST", "/publish?topic=a", "allowed", "Content-Type", "text/plain", "Authorization", "Bearer sesame"), 204)
	c.expect("allowed")
	c.Close()
}

func TestAStreamThatLagsIsDroppedAlone(t *testing.T) {
	eachProtocol(t, func(t *testing.T, flags []string, major int) {
		s, message := start(t, flags...), strings.Repeat("x", 100_000)
		lagging, reader := s.stream("a", major), s.stream("a", major)
		for i := 0; s.figures().Reactor.ClosedLimit == 0; i++ {
			if i*len(message) > 3*maxLag {
				t.Fatalf("the stream is still there after %d messages", i)
			}
			s.publish("a", fmt.Sprint(i, message))
			reader.expect(fmt.Sprint(i, message))
		}
		s.publish("a", "still here")
		reader.expect("still here")
		if _, err := io.Copy(io.Discard, lagging.lines); err == nil {
			t.Error("the stream that lagged ended as if it were complete")
		}
		reader.Close()
		becomes(t, func() int { return s.figures().Topics }, 0)
	})
}

func TestStreamsShareTopicsThroughRedisAndEndAtAGap(t *testing.T) {
	eachProtocol(t, func(t *testing.T, flags []string, major int) {
		addr := freeAddress()
		startRedis(t, addr)
		l := newLink(t, "redis", addr)
		s, other := l.spawn(t, flags...), (&link{url: addr}).spawn(t)
		c := s.stream("t", major)
		other.publish("t", "before")
		c.expect("before")

		l.cut()
		s.healthBecomes(http.StatusServiceUnavailable)
		equal(t, s.status("GET", "/events?topic=new", ""), http.StatusServiceUnavailable)
		other.publish("t", "missed")
		l.down.Store(false)
		s.healthBecomes(http.StatusOK)
		fresh := s.stream("t", major)
		other.publish("t", "after")
		fresh.expect("after")
		c.expectEnd()
		fresh.Close()
		becomes(t, func() int { return s.figures().Topics }, 0)
	})
}

// beginPublishing returns once the server waits for the body, which finish sends.
func (s *instance) beginPublishing(topic string) (finish func(text string) (status int)) {
	body, w := io.Pipe()
	begun, status := make(chan struct{}), make(chan int, 1)
	ctx := httptrace.WithClientTrace(s.t.Context(), &httptrace.ClientTrace{Got100Continue: func() { close(begun) }})
	request := must(http.NewRequestWithContext(ctx, "POST", s.url+"/publish?topic="+topic, body))
	request.Header = header([]string{"Content-Type", "text/plain", "Expect", "100-continue"})
	go func() {
		defer close(status)
		if response, err := s.client.Do(request); err == nil {
			response.Body.Close()
			status <- response.StatusCode
		}
	}()
	select {
	case <-begun:
	case got := <-status:
		s.t.Fatalf("got status %d, want 100", got)
	}
	return func(text string) int { io.WriteString(w, text); w.Close(); return <-status }
}

// beginStopping returns once the server has stopped listening.
func (s *instance) beginStopping() {
	go s.stop()
	becomes(s.t, func() bool {
		nc, err := net.Dial("tcp", s.addr)
		return err != nil || nc.Close() != nil
	}, true)
}

func TestOnSIGTERMAStreamGetsAllThatWasAcceptedAndThenEnds(t *testing.T) {
	eachProtocol(t, func(t *testing.T, flags []string, major int) {
		check := func(t *testing.T, s *instance) {
			large := strings.Repeat("x", maxMessage)
			c, idle := s.stream("a", major), s.stream("idle", major)
			for range 7 {
				s.publish("a", large)
			}
			finish := s.beginPublishing("a")
			s.beginStopping()
			equal(t, finish("the last"), http.StatusNoContent)
			idle.expectEnd()
			for range 7 {
				c.expect(large)
			}
			c.expect("the last")
			c.expectEnd()
			equal(t, s.stop(), nil)
			if strings.Contains(s.log.String(), "not reading") {
				t.Errorf("got the log %q, want no subscriber reset", s.log)
			}
		}
		t.Run("alone", func(t *testing.T) { check(t, spawn(t, flags...)) })
		t.Run("redis", func(t *testing.T) {
			addr := freeAddress()
			startRedis(t, addr)
			check(t, (&link{url: addr}).spawn(t, flags...))
		})
	})
}

func TestAMessageThatComesAfterItsSubscribersHaveGoneIsNotConfirmed(t *testing.T) {
	s := start(t, withTLS(t)...)
	c, finish := s.stream("a", 2), s.beginPublishing("a")
	s.beginStopping()
	c.expectEnd()
	equal(t, finish("too late"), http.StatusServiceUnavailable)
}
