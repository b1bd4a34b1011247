package reactor

import (
	"cmp"
	"errors"
	"io"
)

var errShortFile = opError("SendFile", io.ErrUnexpectedEOF)

// sendFront offers the kernel the front of box, which is ready. If n is less than
// offered, the socket is full.
func (s socket) sendFront(box *outbox) (n, offered int, err error) {
	switch front := box.head; {
	case front.kind == segmentFile:
		return s.sendSpan(front.file)
	case front.next.holdsBytes():
		vec, offered := box.gather(make([][]byte, 0, maxVector))
		n, err = s.sendVector(vec)
		return n, offered, err
	default:
		n, err = s.send(front.bytes())
		return n, len(front.bytes()), err
	}
}

func (s socket) sendSpan(f *fileSpan) (n, offered int, err error) {
	if !f.refused {
		n, err = s.sendFile(f.fd, f.offset, int(min(f.n, maxFileIO)))
		f.refused = errors.Is(err, errors.ErrUnsupported)
		if !f.refused {
			if n == 0 {
				err = cmp.Or(err, errShortFile)
			}
			return n, n, err // A short count need not mean a full socket.
		}
	}
	chunk := newChunk(maxChunk)
	defer chunk.recycle()
	p, err := f.read(chunk.buf[:maxChunk])
	if err != nil {
		return 0, 0, err
	}
	n, err = s.send(p)
	return n, len(p), err
}

// read returns the part of p that it filled from the start of the span.
func (f *fileSpan) read(p []byte) ([]byte, error) {
	n, err := pread(f.fd, p[:min(f.n, int64(len(p)))], f.offset)
	if n == 0 {
		return nil, cmp.Or(err, errShortFile)
	}
	return p[:n], nil
}
