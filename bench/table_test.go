package main

import "testing"

func TestVerdictIsAgainstTheBestPeer(t *testing.T) {
	tb := &table{workload: workload{targets: []target{
		{metric: cpu, limit: 0.5}, {metric: rate, limit: 0.5, strict: true}, {metric: cpu, limit: 2, against: "floor"},
	}}}
	for _, r := range []struct {
		name  string
		role  role
		scale float64
	}{{"reactor", subject, 1}, {"low", peer, 1.25}, {"high", peer, 2}, {"floor", yardstick, 0.5}} {
		for _, drift := range []float64{4, 400, 40} {
			tb.row(r.name, r.role).add(cpu, r.scale*drift)
			tb.row(r.name, r.role).add(rate, r.scale*drift)
		}
	}
	got := tb.verdicts()
	for i, want := range []struct {
		rival string
		ratio float64
		met   bool
	}{{"low", 0.8, false}, {"high", 0.5, false}, {"floor", 2, true}} {
		if v := got[i]; v.rival != want.rival || v.value != want.ratio || v.met() != want.met {
			t.Errorf("target %d: got %s, %v, %v; want %v", i, v.rival, v.value, v.met(), want)
		}
	}
}
