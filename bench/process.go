package main

import (
	"bufio"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A process is a child, with pipes to its standard input and output.
type process struct {
	cmd     *exec.Cmd
	in      io.WriteCloser
	out     *bufio.Reader
	addr    netip.AddrPort
	foreign bool     // It does not watch its standard input.
	backend *process // or nil; it is stopped too
}

// start runs cmd on set. Unless cmd.Stderr is set, both outputs arrive at p.out.
func start(cmd *exec.Cmd, set unix.CPUSet) (*process, error) {
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if cmd.Stderr == nil {
		cmd.Stderr = cmd.Stdout
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := onCores(set, cmd.Start); err != nil {
		return nil, err
	}
	return &process{cmd: cmd, in: in, out: bufio.NewReader(out)}, nil
}

// startServer is start for a program that announces its address.
func startServer(cmd *exec.Cmd, set unix.CPUSet) (*process, error) {
	p, err := start(cmd, set)
	if err != nil {
		return nil, err
	}
	addr, err := p.await(`listening on (127\.0\.0\.1:\d+)`)
	if err == nil {
		p.addr, err = netip.ParseAddrPort(addr)
	}
	if err != nil {
		p.stop()
		return nil, err
	}
	return p, nil
}

// await reads up to a line that matches pattern, and returns the last submatch.
func (p *process) await(pattern string) (string, error) {
	defer p.killAfter(20 * time.Second).Stop()
	for re := regexp.MustCompile(pattern); ; {
		line, err := p.out.ReadString('\n')
		if err != nil {
			return "", fmt.Errorf("%s ended, or hung, before printing %#q", p.cmd.Path, pattern)
		}
		if m := re.FindStringSubmatch(line); m != nil {
			return m[len(m)-1], nil
		}
	}
}

// ask sends a command and returns the answer.
func (p *process) ask(command string) (string, error) {
	fmt.Fprintln(p.in, command) // if this fails, so does await
	return p.await(`.+`)
}

// stop asks p to exit by closing its input, and insists after a while.
func (p *process) stop() {
	defer p.killAfter(3 * time.Second).Stop()
	if p.in.Close(); p.foreign {
		p.cmd.Process.Kill()
	}
	if p.cmd.Wait(); p.backend != nil {
		p.backend.stop()
	}
}

func (p *process) killAfter(d time.Duration) *time.Timer {
	return time.AfterFunc(d, func() { p.cmd.Process.Kill() })
}

// cpu reads the CPU clock of p, which covers all its threads. The clock lags
// behind a thread that is running, so cpu first lets p go to sleep; that also
// charges p for any polling that it does on the way.
func (p *process) cpu() (time.Duration, error) {
	time.Sleep(2 * time.Millisecond)
	var ts unix.Timespec
	err := unix.ClockGettime(int32(^p.cmd.Process.Pid<<3|2), &ts) // the id that clock_getcpuclockid(3) gives
	return time.Duration(ts.Nano()), err
}

// cpuDuring returns the CPU time that p uses while f runs.
func (p *process) cpuDuring(f func() error) (time.Duration, error) {
	before, err := p.cpu()
	if err != nil {
		return 0, err
	}
	if err := f(); err != nil {
		return 0, err
	}
	after, err := p.cpu()
	return after - before, err
}

// resident returns the bytes of p that are in memory, counted page by page.
func (p *process) resident() (float64, error) {
	kB, err := strconv.ParseFloat(procField(fmt.Sprintf("/proc/%d/smaps_rollup", p.cmd.Process.Pid), `Rss:\s*(\d+)`), 64)
	return kB * 1024, err
}

// switches returns how often the threads of p have left a core.
func (p *process) switches() (n float64) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.cmd.Process.Pid))
	for _, path := range threads {
		runs, _ := strconv.ParseFloat(procField(path, `(\d+)\n`), 64)
		n += runs
	}
	return n
}

func (p *process) descriptors() (float64, error) {
	all, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.cmd.Process.Pid))
	return float64(len(all)), err
}

// procField returns the first submatch of pattern in a file, or "unknown".
func procField(path, pattern string) string {
	text, _ := os.ReadFile(path)
	if m := regexp.MustCompile(pattern).FindSubmatch(text); m != nil {
		return string(m[1])
	}
	return "unknown"
}
