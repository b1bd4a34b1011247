package serve

import (
	"bufio"
	"encoding/binary"
	"hash/crc32"
	"net"
	"sync/atomic"
)

// Clients is the main loop of mode Client. The load connects, and sends a line with a URL for each
// WebSocket that it wants. dial opens that, and has it call Received for each message.
func Clients(dial func(url string)) {
	ln := Listen()
	go Ready(ln.Addr())
	control = Must(ln.Accept())
	for lines := bufio.NewScanner(control); lines.Scan(); {
		dial(lines.Text())
		dialled.Add(1)
		Must(control.Write([]byte{0}))
	}
	select {} // Ready exits.
}

var (
	control net.Conn
	dialled atomic.Uint64
	round   atomic.Uint64 // the sum of the checksums so far in its upper half, and a count of bytes in its lower
)

// Received counts a message. Once every client has had Size bytes, it sends the load the sum of
// the messages' checksums.
func Received(message []byte) {
	state := round.Add(uint64(Digest(message))<<32 | uint64(len(message)))
	if uint64(uint32(state)) == dialled.Load()*uint64(Size) {
		round.Store(0)
		Must(control.Write(binary.BigEndian.AppendUint32(nil, uint32(state>>32))))
	}
}

// Digest is the checksum of a message in mode Client.
func Digest(message []byte) uint32 { return crc32.Checksum(message, castagnoli) }
