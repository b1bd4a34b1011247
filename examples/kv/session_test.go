//go:build unix

package main

import (
	"fmt"
	"testing"
)

func TestHelloSwitchesOnlyItsConnection(t *testing.T) {
	greeting := func(head string, proto int, id int64) string {
		return fmt.Sprintf("%s\r\n$6\r\nserver\r\n$2\r\nkv\r\n$7\r\nversion\r\n$5\r\n7.0.0\r\n"+
			"$5\r\nproto\r\n:%d\r\n$2\r\nid\r\n:%d\r\n$4\r\nmode\r\n$10\r\nstandalone\r\n"+
			"$4\r\nrole\r\n$6\r\nmaster\r\n$7\r\nmodules\r\n*0\r\n", head, proto, id)
	}
	_, _, addr := oneLoop(t)
	id := lastID.Load() + 1
	c := dial(t, addr)
	exchange(t, c, "GET k\nHELLO 3\nGET k\n", "$-1\r\n"+greeting("%7", 3, id)+"_\r\n")
	exchange(t, dial(t, addr), "HELLO\nGET k\n", greeting("*14", 2, id+1)+"$-1\r\n")
	exchange(t, c, "HELLO\nHELLO 2\nGET k\n", greeting("%7", 3, id)+greeting("*14", 2, id)+"$-1\r\n")
}

func TestQuitEndsAPipeline(t *testing.T) {
	addr, _ := start(t)
	c := dial(t, addr)
	exchange(t, c, "SLEEP 0\nPING\nQUIT\nSET k v\n", "+OK\r\n+PONG\r\n+OK\r\n")
	expectRest(t, c, "")
	exchange(t, dial(t, addr), "GET k\n", "$-1\r\n")
}
