package main

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/reactor/reactor"
)

func encode(args ...string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "*%d\r\n", len(args))
	for _, arg := range args {
		fmt.Fprintf(&b, "$%d\r\n%s\r\n", len(arg), arg)
	}
	return b.String()
}

// parseAll feeds input to a parser in pieces of the sizes that size returns.
func parseAll(input string, size func() int) (requests [][]string, err error) {
	var p parser
	var in reactor.Buffer
	for input != "" {
		n := min(size(), len(input))
		in.WriteString(input[:n])
		input = input[n:]
		for {
			ok, err := p.next(&in)
			if err != nil {
				return requests, err
			} else if !ok {
				break
			}
			request := []string{}
			for _, arg := range p.args {
				request = append(request, string(arg))
			}
			requests = append(requests, request)
		}
	}
	return requests, nil
}

func by(n int) func() int { return func() int { return n } }

var parseTests = []struct {
	input string
	want  [][]string
	err   error
}{
	{"PING\r\n get \t k\xff\n\r\n", [][]string{{"PING"}, {"get", "k\xff"}, {}}, nil},
	{encode("SET", "", "a\r\n\x00") + encode() + "x\n", [][]string{{"SET", "", "a\r\n\x00"}, {}, {"x"}}, nil},
	{"*2\r\n$1\r\na\r\n$5\r\nab", nil, nil},
	{"x\n*1\r\n$1\r\nab\r\n", [][]string{{"x"}}, errMalformed},
	{"*\r\n", nil, errMalformed},
	{"*-1\r\n", nil, errMalformed},
	{"*1\n$1\n", nil, errMalformed},
	{"*1\r\n:1\r\n", nil, errMalformed},
	{"*1\r\n$-1\r\n", nil, errMalformed},
	{"*00000000000000", nil, errMalformed},
	{"*4097\r\n", nil, errTooLarge},
	{"*1\r\n$33554432\r\n", nil, errTooLarge},
	{"*1\r\n$18446744073709551617\r\n", nil, errTooLarge},
}

func TestParse(t *testing.T) {
	check := func(input string, want [][]string, wantErr error) {
		for _, size := range []int{1, 3, len(input)} {
			if got, err := parseAll(input, by(size)); err != wantErr || !cmp.Equal(got, want) {
				t.Errorf("%.40q by %d: %.40q, %v; want %.40q, %v", input, size, got, err, want, wantErr)
			}
		}
	}
	for _, tt := range parseTests {
		check(tt.input, tt.want, tt.err)
	}
	longest := strings.Repeat("x", maxInline)
	check(longest+"\r\n", [][]string{{longest}}, nil)
	check(longest+"x\n", nil, errTooLarge)
	check(longest+"xx", nil, errTooLarge)
	check(strings.Repeat("x ", maxArgs+1)+"\n", nil, errTooLarge)
}

func TestParserDoesNotGoBack(t *testing.T) {
	var p parser
	var in reactor.Buffer
	in.WriteString("*2\r\n$1\r\na\r\n$1\r\n")
	p.next(&in)
	copy(in.Bytes(), "*?????????") // a second look at this would find it malformed
	in.WriteString("b\r\n")
	if ok, err := p.next(&in); !ok {
		t.Errorf("next = false, %v", err)
	}
}

func TestClaimedLengthsAllocateNothing(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := parseAll("*4096\r\n$30000000\r\nabc", by(1))
	runtime.ReadMemStats(&after)
	if n := after.TotalAlloc - before.TotalAlloc; err != nil || n > 16<<10 {
		t.Errorf("allocated %d bytes, error %v", n, err)
	}
}

func FuzzParse(f *testing.F) {
	for i, tt := range parseTests {
		f.Add(tt.input, uint64(i))
	}
	f.Fuzz(func(t *testing.T, input string, seed uint64) {
		want, wantErr := parseAll(input, by(len(input)))
		rng := rand.New(rand.NewPCG(seed, 0))
		for _, size := range []func() int{by(1), func() int { return 1 + rng.IntN(16) }} {
			if got, err := parseAll(input, size); err != wantErr || !cmp.Equal(got, want) {
				t.Fatalf("in pieces: %q, %v; whole: %q, %v", got, err, want, wantErr)
			}
		}
		for _, request := range want {
			if got, err := parseAll(encode(request...), by(7)); err != nil || !cmp.Equal(got, [][]string{request}) {
				t.Fatalf("%q came back as %q, %v", request, got, err)
			}
		}
	})
}
