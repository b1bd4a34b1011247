package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestAResultIsAgainstTheBestPeer(t *testing.T) {
	tb := &table{workload: workload{compare: []comparison{{metric: cpu}, {metric: rate}, {metric: cpu, against: "floor"}}}}
	for _, r := range []struct {
		name  string
		role  role
		scale float64
	}{{"reactor", subject, 1}, {"low", peer, 1.25}, {"high", peer, 2}, {"floor", yardstick, 0.5}, {"HEAD", earlier, 0.1}} {
		for _, drift := range []float64{4, 400, 40} {
			tb.row(r.name, r.role).add(cpu, r.scale*drift)
			tb.row(r.name, r.role).add(rate, r.scale*drift)
		}
	}
	got := tb.results()
	for i, want := range []string{"low 0.80", "high 0.50", "floor 2.00"} {
		if got := got[i].rival.name + " " + got[i].ratio.String(); got != want {
			t.Errorf("comparison %d: got %s, want %s", i, got, want)
		}
	}
}

func TestARatioShowsHowMuchTheStartsDiffer(t *testing.T) {
	tb := new(table)
	ours, theirs := tb.row("reactor", subject), tb.row("other", peer)
	for _, rounds := range [][]float64{{2, 2, 100}, {0.5, 0.5, 0.5}} {
		for _, v := range rounds {
			ours.add(cpu, v)
			theirs.add(cpu, 1)
		}
		tb.start++
	}
	if got, want := ours.over(theirs, cpu).String(), "1.00 ±0.69"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestUpdateRewritesOnlyTheRowsThatWereMeasured(t *testing.T) {
	tb := &table{workload: workload{name: "echo", compare: []comparison{{metric: cpu}, {metric: cpu, against: "floor"}}}}
	tb.row("reactor", subject).add(cpu, 2)
	tb.row("gnet", peer).add(cpu, 4)
	tb.row("floor", yardstick).add(cpu, 1)
	const rows = "| A | `echo` | CPU, µs/message | %s |\n| B | `echo` | CPU, µs/message | %s |\n| C | `tls` | CPU, µs/message | 9 | net | 9 | 1 |\n"
	path := filepath.Join(t.TempDir(), "page.md")
	if err := os.WriteFile(path, fmt.Appendf(nil, rows, "9 | nbio | 9 | 1", "9 | (floor) | 9 | 1"), 0o666); err != nil {
		t.Fatal(err)
	}
	err := update(path, []*table{tb})
	got, _ := os.ReadFile(path)
	if want := fmt.Sprintf(rows, "2.00 | gnet | 4.00 | 0.50", "2.00 | (floor) | 1.00 | 2.00"); err != nil || string(got) != want {
		t.Errorf("got %v and\n%swant\n%s", err, got, want)
	}
}
