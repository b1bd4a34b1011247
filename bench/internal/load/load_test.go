package load

import (
	"net"
	"testing"
	"time"
)

// xorServer returns each byte that it is sent, with the bits of mask flipped in the last of every read.
func xorServer(t *testing.T, mask byte) (*net.TCPAddr, *net.UDPAddr) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ln.Close() })
	pc, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { pc.Close() })
	go func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			go func() {
				defer c.Close()
				buf := make([]byte, 4096)
				for n, err := c.Read(buf); err == nil; n, err = c.Read(buf) {
					buf[n-1] ^= mask
					c.Write(buf[:n])
				}
			}()
		}
	}()
	go func() {
		buf := make([]byte, 4096)
		for n, from, err := pc.ReadFrom(buf); err == nil; n, from, err = pc.ReadFrom(buf) {
			buf[n-1] ^= mask
			pc.WriteTo(buf[:n], from)
		}
	}()
	return ln.Addr().(*net.TCPAddr), pc.LocalAddr().(*net.UDPAddr)
}

func TestLoadChecksReplies(t *testing.T) {
	for mask, want := range []error{nil, errMismatch} {
		tcp, udp := xorServer(t, byte(mask))
		for name, dial := range map[string]func() (Load, error){
			"large": func() (Load, error) { return TCP(tcp.AddrPort(), Config{Conns: 2, Size: 64 << 10}) },
			"churn": func() (Load, error) { return TCP(tcp.AddrPort(), Config{Conns: 2, Size: 64, Churn: true}) },
			"paced": func() (Load, error) { return TCP(tcp.AddrPort(), Config{Conns: 2, Size: 64, Pace: time.Millisecond}) },
			"udp":   func() (Load, error) { return UDP(udp.AddrPort(), Config{Conns: 2, Size: 64, Depth: 4}) },
		} {
			l, err := dial()
			if err != nil {
				t.Fatal(name, err)
			}
			var r Result
			err = l.Run(&r, func(d time.Duration) bool { return r.Messages < 20 && d < patience })
			if err != want || err == nil && r.Messages < 20 {
				t.Errorf("%s, mask %d: %d messages and error %v, want error %v", name, mask, r.Messages, err, want)
			}
			l.Close()
		}
	}
}
