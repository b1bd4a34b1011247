//go:build unix

package reactor_test

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/reactor/reactor"
	"golang.org/x/sys/unix"
)

// Some tests need a second process, which is this binary in another role.

const (
	childRole = "REACTOR_TEST_CHILD"
	emulator  = "REACTOR_TEST_EXEC" // what go test's -exec was given, if anything
)

var children = map[string]func(){
	"Goexit in OnOpen": func() {
		r := must(reactor.New())
		a := must(r.Listen("tcp", loopback, use(reactor.Handler{OnOpen: func(*reactor.Conn) error { runtime.Goexit(); return nil }})))
		defer must(net.Dial("tcp", a.Addr().String())).Close()
		awaitParent()
	},
	"Goexit in a task": func() { must(reactor.New()).BaseLoop().QueueInLoop(runtime.Goexit); awaitParent() },
	"boom in a timer":  func() { must(reactor.New()).BaseLoop().AfterFunc(0, func() { panic("boom") }); awaitParent() },
	"idle clients": func() {
		var clients []net.Conn
		for batch := range slices.Chunk(make([]net.Conn, must(strconv.Atoi(os.Args[2]))), 500) {
			for i := range batch {
				batch[i] = must(net.Dial("tcp", os.Args[1]))
				batch[i].Write(noise(1))
			}
			for _, nc := range batch {
				must(nc.Read(make([]byte, 1)))
			}
			clients = append(clients, batch...)
			fmt.Println(len(clients), "connected")
		}
		awaitParent()
		runtime.KeepAlive(clients)
	},
	"few descriptors": func() {
		r := must(reactor.New(reactor.WithLoops(0), reactor.WithLogger(slog.New(slog.NewTextHandler(os.Stdout, nil)))))
		a := must(r.Listen("tcp", loopback, use(echoHandler)))
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 32, Max: 32}); err != nil {
			panic(err)
		}
		fmt.Println(a.Addr())
		bufio.NewReader(os.Stdin).ReadLine()
		settles(func() bool {
			last := r.BaseLoop().PollTime()
			time.Sleep(30 * time.Millisecond)
			return r.BaseLoop().PollTime().Equal(last) && errOf(fmt.Println("not spinning")) == nil
		})
		awaitParent()
	},
	"Listener with few descriptors": func() {
		ln := must(must(reactor.New(reactor.WithLoops(2), onLog(func() {}))).Listener(must(net.Listen("tcp", loopback))))
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 40, Max: 40}); err != nil {
			panic(err)
		}
		fmt.Println(ln.Addr())
		go func() {
			for {
				nc := must(ln.Accept())
				go func() { io.Copy(struct{ io.Writer }{nc}, nc); nc.Close() }()
			}
		}()
		awaitParent()
	},
	"uploader": func() {
		nc := must(net.Dial("tcp", os.Args[1]))
		for p := make([]byte, MiB); errOf(nc.Write(p)) == nil; { // until the test's Reactor closes
		}
	},
	"successor": func() {
		ln := must(net.FileListener(os.NewFile(3, "listener")))
		must(must(reactor.New()).Serve(ln, answer("new")))
		fmt.Println("serving")
		awaitParent()
	},
}

func awaitParent() { io.Copy(io.Discard, os.Stdin) }

type child struct {
	t      *testing.T
	stdin  io.WriteCloser
	output *bufio.Scanner
	limit  *time.Timer // It kills a child that has been silent for too long.
}

func childCommand(role string, args ...string) *exec.Cmd {
	args = slices.Concat(strings.Fields(os.Getenv(emulator)), []string{must(os.Executable())}, args)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append(os.Environ(), childRole+"="+role, "GORACE=atexit_sleep_ms=0")
	return cmd
}

func startChild(t *testing.T, role string, args ...string) child {
	return start(t, childCommand(role, args...))
}

func start(t *testing.T, cmd *exec.Cmd) child {
	guard(t)
	stdin, stdout := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	cmd.Stderr = cmd.Stdout
	ok(t, cmd.Start())
	limit := time.AfterFunc(patience, func() { cmd.Process.Kill() })
	t.Cleanup(func() {
		stdin.Close()
		cmd.Wait()
		limit.Stop()
	})
	return child{t, stdin, bufio.NewScanner(stdout), limit}
}

// expect returns the next line, which must contain text.
func (c child) expect(text string) string {
	c.t.Helper()
	if !c.output.Scan() || !strings.Contains(c.output.Text(), text) {
		c.t.Fatalf("the child said %q, want %q", c.output.Text(), text)
	}
	c.limit.Reset(patience)
	return c.output.Text()
}

func TestGoexitOrAPanicOnTheLoopItselfCrashesLoudly(t *testing.T) {
	for _, role := range []string{"Goexit in OnOpen", "Goexit in a task", "boom in a timer"} {
		line := startChild(t, role).expect("panic: ")
		contains(t, line, strings.Fields(role)[0])
	}
}

func TestAcceptSurvivesRunningOutOfDescriptors(t *testing.T) {
	server := startChild(t, "few descriptors")
	addr := must(net.ResolveTCPAddr("tcp", server.expect("127.0.0.1")))
	var clients []peer
	for range 60 {
		clients = append(clients, dial(t, addr))
	}
	server.expect("too many open files")
	fmt.Fprintln(server.stdin)
	server.expect("not spinning") // and no more log lines before it
	for _, p := range clients {
		p.ping()
		p.Close()
	}
}

func TestAChildInheritsNoDescriptor(t *testing.T) {
	list := func() string { return string(must(exec.Command("sh", "-c", "echo /dev/fd/*").Output())) }
	before := list()
	s := serve(t, reactor.Handler{})
	_, c := s.connect()
	ok(t, c.SendFile(noiseFile(t, 16*MiB), 0, 16*MiB))
	must(c.Loop().Dial("tcp", s.Addr().String(), s.setup))
	s.conn()
	s.conn()
	must(s.r.ListenPacket("udp", loopback, echoPacket))
	defer must(s.File()).Close()
	equal(t, list(), before)
}

// answer replies to a request and closes, and lets Shutdown wait for that.
func answer(text string) func(*reactor.Conn) reactor.Handler {
	return use(reactor.Handler{
		OnData:     func(c *reactor.Conn, _ *reactor.Buffer) error { c.WriteString(text); return c.Close() },
		OnShutdown: func(*reactor.Conn) error { return nil },
	})
}

func TestRestartAcrossProcessesRefusesNoConnection(t *testing.T) {
	eachNetwork(t, func(t *testing.T, network string) {
		r := newReactor(t)
		a := must(r.Listen(network, freeAddress(t, network), answer("old")))
		ask := func() (string, error) {
			nc, err := net.Dial(network, a.Addr().String())
			if err != nil {
				return "", err
			}
			defer nc.Close()
			nc.SetDeadline(time.Now().Add(patience))
			nc.Write([]byte("?"))
			got, err := io.ReadAll(nc)
			return string(got), err
		}
		equal(t, must(ask()), "old")
		var stop atomic.Bool
		asking := async(func() error {
			for i := 0; i < 10_000 && !stop.Load(); i++ {
				if got, err := ask(); err != nil || got != "old" && got != "new" {
					return fmt.Errorf("got %q, %v", got, err)
				}
			}
			return nil
		})

		cmd, f := childCommand("successor"), must(a.File())
		cmd.ExtraFiles = []*os.File{f}
		start(t, cmd).expect("serving")
		f.Close()
		ok(t, shutdown(r))
		equal(t, must(ask()), "new")
		stop.Store(true)
		ok(t, await(t, asking))
	})
}
