package main

import "testing"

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
