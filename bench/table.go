package main

import (
	"cmp"
	"slices"
)

// A metric is a column of a table.
type metric struct {
	name, unit string
	higher     bool // is better
	aside      bool // it explains the others, and has no ratio
}

// of returns m as measured for one of several commands.
func (m metric) of(command string) metric {
	m.name = command + " " + m.name
	return m
}

// A target is a comparison that the summary reports.
type target struct {
	metric   metric
	limit    float64 // on reactor's ratio; 0 for none
	against  string  // a row's name; by default the best peer
	strict   bool    // the limit itself is a miss
	zero     bool    // not a ratio: the figure itself must be 0
	headline bool    // it is in the chart
}

// A table holds a workload's measurements.
type table struct {
	workload
	rows []*row
}

// A row holds one contestant's figures, one a round.
type row struct {
	name   string
	role   role
	rounds map[metric][]float64
}

// row finds the row of that name, or adds it.
func (t *table) row(name string, role role) *row {
	for _, r := range t.rows {
		if r.name == name {
			return r
		}
	}
	r := &row{name, role, map[metric][]float64{}}
	t.rows = append(t.rows, r)
	return r
}

func (r *row) add(m metric, v float64) { r.rounds[m] = append(r.rounds[m], v) }

func (r *row) median(m metric) float64 { return median(slices.Clone(r.rounds[m])) }

// ratios returns r's figure over other's, round by round.
func (r *row) ratios(other *row, m metric) []float64 {
	ratios := slices.Clone(r.rounds[m])
	for i := range ratios {
		ratios[i] /= other.rounds[m][i]
	}
	return ratios
}

// A verdict is how a build of reactor did against a target.
type verdict struct {
	target
	subject   string
	rival     string  // empty if the target is zero
	value     float64 // the median ratio, or the figure that should be zero
	low, high float64 // the quartiles of the ratio
}

// verdicts leaves out the targets whose rivals did not run.
func (t *table) verdicts() (all []verdict) {
	for _, goal := range t.targets {
		for _, r := range t.rows {
			if r.role != subject {
				continue
			}
			if v, ok := t.judge(r, goal); ok {
				all = append(all, v)
			}
		}
	}
	return all
}

func (t *table) judge(r *row, goal target) (worst verdict, ok bool) {
	if goal.zero {
		return verdict{target: goal, subject: r.name, value: r.median(goal.metric)}, true
	}
	for _, rival := range t.rows {
		if rival.name == goal.against || goal.against == "" && rival.role == peer {
			ratios := r.ratios(rival, goal.metric)
			v := verdict{goal, r.name, rival.name, median(ratios), quantile(ratios, 0.25), quantile(ratios, 0.75)}
			if !ok || goal.metric.lead(v.value) < goal.metric.lead(worst.value) {
				worst, ok = v, true
			}
		}
	}
	return worst, ok
}

// lead turns a ratio so that more is better.
func (m metric) lead(ratio float64) float64 {
	if m.higher {
		return ratio
	}
	return 1 / ratio
}

func (v verdict) met() bool {
	switch {
	case v.value == v.limit:
		return !v.strict
	case v.metric.higher:
		return v.value > v.limit
	}
	return v.value < v.limit
}

// median sorts s.
func median(s []float64) float64 {
	slices.Sort(s)
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}

// quantile sorts s. Of nothing, it is zero.
func quantile[T cmp.Ordered](s []T, q float64) (v T) {
	if len(s) == 0 {
		return v
	}
	slices.Sort(s)
	return s[int(q*float64(len(s)))]
}
