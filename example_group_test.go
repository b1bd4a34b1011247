//go:build unix

package reactor_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/reactor/reactor"
)

// Subscribers are welcomed, and then get each message. join is a client that waits
// for the welcome.
func ExampleGroup() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var subscribers reactor.Group
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteString("welcome\n")
		subscribers.Add(c) // It leaves by itself when it closes.
		return reactor.Handler{}
	}, reactor.WithOutputLimit(1<<20))) // One that is further behind than this is dropped.

	one, two := join(a.Addr()), join(a.Addr())
	defer one.Close()
	defer two.Close()
	fmt.Fprintln(&subscribers, "news for", subscribers.Len())
	fmt.Print(one.line(), two.line())
	// Output:
	// news for 2
	// news for 2
}

// A house keeps each room for as long as that has members.
type house struct {
	mu    sync.Mutex
	rooms map[string]*reactor.Group
}

// enter adds c to a room. Call leave from c's OnClose.
func (h *house) enter(c *reactor.Conn, name string) (room *reactor.Group, leave func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if room = h.rooms[name]; room == nil {
		room = new(reactor.Group)
		h.rooms[name] = room
	}
	room.Add(c)
	return room, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if room.Remove(c); room.Len() == 0 && h.rooms[name] == room {
			delete(h.rooms, name)
		}
	}
}

// A server with many rooms forgets each when its last member has left.
func ExampleGroup_rooms() {
	r := must(reactor.New())
	h := &house{rooms: make(map[string]*reactor.Group)}
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		room, leave := h.enter(c, "kitchen")
		fmt.Fprintln(room, room.Len(), "in the kitchen")
		return reactor.Handler{OnClose: func(*reactor.Conn, error) { leave() }}
	}))

	client := must(net.Dial("tcp", a.Addr().String()))
	fmt.Print(must(bufio.NewReader(client).ReadString('\n')))
	client.Close()
	r.Shutdown(context.Background())
	fmt.Println(len(h.rooms), "rooms are left")
	// Output:
	// 1 in the kitchen
	// 0 rooms are left
}

func ExampleGroup_WriteIf() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var room reactor.Group
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteString("welcome\n")
		room.Add(c)
		return reactor.Handler{OnData: reactor.Frames(reactor.Lines, func(sender *reactor.Conn, line []byte) error {
			_, err := room.WriteIf(fmt.Appendf(nil, "%q\n", line), func(member *reactor.Conn) bool {
				return member != sender && !member.Congested()
			})
			return err
		})}
	}))

	listener := join(a.Addr())
	defer listener.Close()
	fmt.Print(talk(a.Addr(), "hello\n"), listener.line())
	// Output:
	// welcome
	// "hello"
}

// A ticker sends each subscriber the newest price that it can take.
type ticker struct{ subscribers reactor.Group }

func (t *ticker) subscribe(c *reactor.Conn) { t.subscribers.AddLatest(c) }

func (t *ticker) publish(price int) error {
	return t.subscribers.WriteMessage(reactor.Message{Data: fmt.Append(nil, price), Text: true})
}

// subscribeToEvents serves one event stream with that setup, and returns the client's end.
func subscribeToEvents(r *reactor.Reactor, lastID string, setup func(*reactor.Conn, *http.Request)) io.ReadCloser {
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.NextLoop().ServeEvents(w, req, func(c *reactor.Conn) reactor.Handler {
			setup(c, req)
			return reactor.Handler{}
		})
	}))
	defer srv.Close() // The stream has moved to a loop, and outlives the server.
	req := must(http.NewRequest("GET", srv.URL, nil))
	req.Header.Set("Last-Event-ID", lastID)
	return must(http.DefaultClient.Do(req)).Body
}

// This subscriber does not read until 200,000 prices have been published. It misses most
// of them, but never the last.
func ExampleGroup_AddLatest() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var prices ticker
	stream := subscribeToEvents(r, "", func(c *reactor.Conn, _ *http.Request) { prices.subscribe(c) })
	defer stream.Close()
	for price := range 200_000 {
		prices.publish(price)
	}
	got := 1
	for in := bufio.NewReader(stream); must(in.ReadString('\n')) != "data: 199999\n"; got++ {
		in.ReadString('\n')
	}
	fmt.Println("got the last price; skipped some:", got < 200_000)
	// Output: got the last price; skipped some: true
}

// A lobby knows who is present.
type lobby struct{ members reactor.Group }

func (l *lobby) enter(c *reactor.Conn, name string) {
	c.SetValue(name) // This comes first, so that every member has a name.
	l.members.Add(c)
}

func (l *lobby) present() (names []string) {
	for c := range l.members.Members() {
		names = append(names, c.Value().(string))
	}
	slices.Sort(names)
	return names
}

func ExampleGroup_Members() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var room lobby
	var guests atomic.Int32
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		room.enter(c, fmt.Sprint("guest", guests.Add(1)))
		c.WriteString("welcome\n")
		return reactor.Handler{}
	}))

	one, two := join(a.Addr()), join(a.Addr())
	defer one.Close()
	defer two.Close()
	fmt.Println(room.present())
	// Output: [guest1 guest2]
}

// A topic numbers its messages from 1, and remembers the last thousand.
type topic struct {
	mu      sync.Mutex
	members reactor.Group
	history []reactor.Message
	last    int
}

func (t *topic) publish(text string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	m := reactor.Message{ID: strconv.Itoa(t.last + 1), Data: []byte(text), Text: true}
	if err := t.members.WriteMessage(m); err != nil {
		return err
	}
	t.history, t.last = append(t.history[max(0, len(t.history)-999):], m), t.last+1
	return nil
}

// resume sends c every message after the one with lastID, and then the new ones.
func (t *topic) resume(c *reactor.Conn, lastID string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	missed := []reactor.Message{{ID: strconv.Itoa(t.last), Event: "start", Text: true}}
	if seen, err := strconv.Atoi(lastID); err == nil && seen <= t.last && seen >= t.last-len(t.history) {
		missed = t.history[len(t.history)-(t.last-seen):]
	}
	for _, m := range missed {
		if err := c.WriteMessage(m); err != nil {
			return err
		}
	}
	t.members.Add(c)
	return nil
}

// A client that comes back says which message it saw last, and sees no gap.
func ExampleGroup_resume() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var news topic
	news.publish("seen before")
	news.publish("missed")
	stream := subscribeToEvents(r, "1", func(c *reactor.Conn, req *http.Request) {
		news.resume(c, req.Header.Get("Last-Event-ID"))
	})
	defer stream.Close()
	news.publish("new")
	for in, lines := bufio.NewReader(stream), 0; lines < 5; lines++ {
		fmt.Print(must(in.ReadString('\n')))
	}
	// Output:
	// id: 2
	// data: missed
	//
	// id: 3
	// data: new
}

// A goroutine publishes readings that nobody would miss, and skips them while the loops are behind.
func ExampleGroup_Behind() {
	var gauges reactor.Group
	for reading := range 3 {
		if gauges.Behind() {
			continue
		}
		fmt.Fprintln(&gauges, reading)
		fmt.Println("published", reading)
	}
	// Output:
	// published 0
	// published 1
	// published 2
}

// A goroutine publishes as fast as the loops can send, and leaves all the sending to them.
func ExampleGroup_Wait() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var subscribers reactor.Group
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.WriteString("welcome\n")
		subscribers.Add(c)
		return reactor.Handler{}
	}))
	subscriber := join(a.Addr())
	defer subscriber.Close()

	for i := range 10_000 {
		fmt.Fprintln(&subscribers, "line", i)
		if subscribers.Behind() {
			subscribers.Wait(context.Background())
		}
	}
	for range 9_999 {
		subscriber.line()
	}
	fmt.Print(subscriber.line())
	// Output: line 9999
}

// The server finds its own state again from a connection that it has looked up.
func ExampleConn_SetValue() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	type session struct{ plan string }
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.SetValue(&session{plan: "free"})
		c.WriteString("welcome\n")
		return reactor.Handler{}
	}))

	client := join(a.Addr())
	defer client.Close()
	for c := range r.Conns() {
		if s, ok := c.Value().(*session); ok { // A connection has no value until its setup has run.
			fmt.Println(s.plan)
		}
	}
	// Output: free
}

// A message goes only to the members whose value asks for it.
func ExampleConn_Value() {
	r := must(reactor.New())
	defer r.Shutdown(context.Background())

	var readers reactor.Group
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.SetValue("sport")
		c.WriteString("welcome\n")
		readers.Add(c)
		return reactor.Handler{}
	}))

	reader := join(a.Addr())
	defer reader.Close()
	for _, subject := range []string{"weather", "sport"} {
		readers.WriteIf([]byte("news of "+subject+"\n"), func(c *reactor.Conn) bool { return c.Value() == subject })
	}
	fmt.Print(reader.line())
	// Output: news of sport
}

// The backlog for a peer that does not read waits in the connection, where the program
// can see it, and not in the kernel.
func ExampleWithUnsentLimit() {
	r := must(reactor.New())
	defer r.Close()

	congested := make(chan bool)
	a := must(r.Listen("tcp", "127.0.0.1:0", func(c *reactor.Conn) reactor.Handler {
		c.Write(make([]byte, 2<<20))
		congested <- c.Congested()
		return reactor.Handler{}
	}, reactor.WithUnsentLimit(16<<10)))

	client := must(net.Dial("tcp", a.Addr().String()))
	defer client.Close()
	fmt.Println("congested:", <-congested)
	// Output: congested: true
}
