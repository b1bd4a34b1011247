package reactor

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

type framing struct {
	Frames   []string
	Rest     string
	TooLarge bool
}

const frameLimit = 40_000

func wholeLines(stream []byte) (f framing) {
	lines := strings.Split(string(stream), "\n")
	for _, line := range lines[:len(lines)-1] {
		f.Frames = append(f.Frames, strings.TrimSuffix(line, "\r"))
	}
	f.Rest = lines[len(lines)-1]
	return f
}

func wholePrefixed(stream []byte) (f framing) {
	for len(stream) >= 4 {
		n := binary.BigEndian.Uint32(stream)
		if f.TooLarge = n > frameLimit; f.TooLarge {
			return f
		}
		if int(n) > len(stream)-4 {
			break
		}
		f.Frames, stream = append(f.Frames, string(stream[4:4+n])), stream[4+n:]
	}
	f.Rest = string(stream)
	return f
}

// inPieces delivers stream as a loop does, in reads whose sizes cuts gives.
func inPieces(split SplitFunc, stream, cuts []byte) (f framing) {
	onData := Frames(split, func(_ *Conn, frame []byte) error {
		f.Frames = append(f.Frames, string(frame))
		return nil
	})
	var area readArea
	var leftover *Buffer
	for i := 0; len(stream) > 0; i++ {
		cut := int(cuts[i%len(cuts)])
		n := copy(area.space()[:1+cut*cut], stream)
		stream = stream[n:]
		in := area.join(leftover, n, 0)
		lent := in.Bytes()
		if err := onData(new(Conn), in); err != nil {
			f.TooLarge = errors.Is(err, ErrInputLimit)
			return f
		}
		leftover = area.keep(leftover, in, math.MaxInt)
		poison(lent, in, leftover)
	}
	if leftover != nil {
		f.Rest = leftover.String()
	}
	return f
}

// FuzzFrames holds that the frames do not depend on how the stream was cut up.
// Each '*' in it stands for a long run, so that frames outgrow the read area.
func FuzzFrames(f *testing.F) {
	f.Add([]byte("one\r\ntwo\n\n\r\r\nrest\r"), []byte{0})
	f.Add([]byte("a*\n***\r\n*******b\n**"), []byte{255, 3, 90, 0, 130})
	f.Add([]byte("\x00\x00\x00\x02hi\x00\x00\x00\x00\x00\x00\x00\x09half"), []byte{1, 0})
	f.Add([]byte("\x00\x00\x75\x30***\x00\x00\x00\x01x\xff\xff\xff\xff"), []byte{70, 0})
	f.Fuzz(func(t *testing.T, stream, cuts []byte) {
		stream = bytes.Replace(stream, []byte("*"), bytes.Repeat([]byte("0123456789"), 1000), 16)
		cuts = append(slices.Clip(cuts), 0)
		if diff := cmp.Diff(wholeLines(stream), inPieces(Lines, stream, cuts)); diff != "" {
			t.Errorf("Lines (-want +got)\n%s", diff)
		}
		if diff := cmp.Diff(wholePrefixed(stream), inPieces(LengthPrefixed(frameLimit), stream, cuts)); diff != "" {
			t.Errorf("LengthPrefixed (-want +got)\n%s", diff)
		}
	})
}
