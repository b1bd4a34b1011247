package main

import (
	"cmp"
	"math"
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

// A comparison is a line of the summary.
type comparison struct {
	metric   metric
	against  string // a row's name; by default the best peer
	headline bool   // it is in the chart
}

// A table holds a workload's measurements.
type table struct {
	workload
	start    int // counts the starts of the servers, from 0
	entrants []server
	rows     []*row
}

// A row holds one contestant's figures, by start and then by round.
type row struct {
	name    string
	role    role
	table   *table
	figures map[metric][][]float64
}

// row finds the row of that name, or adds it.
func (t *table) row(name string, role role) *row {
	r := t.find(name)
	if r == nil {
		r = &row{name, role, t, map[metric][][]float64{}}
		t.rows = append(t.rows, r)
	}
	return r
}

// find returns the row of that name, or nil.
func (t *table) find(name string) *row {
	if i := slices.IndexFunc(t.rows, func(r *row) bool { return r.name == name }); i >= 0 {
		return t.rows[i]
	}
	return nil
}

func (r *row) add(m metric, v float64) {
	starts := r.figures[m]
	for len(starts) <= r.table.start {
		starts = append(starts, nil)
	}
	starts[r.table.start] = append(starts[r.table.start], v)
	r.figures[m] = starts
}

func (r *row) median(m metric) float64 { return median(slices.Concat(r.figures[m]...)) }

// A ratio is one row's figure over another's. Each start gives the median of its
// rounds' ratios, and value is the geometric mean of those.
type ratio struct {
	value float64
	noise float64 // the standard error of value, or 0 after a single start
}

func (r *row) over(other *row, m metric) ratio {
	var logs []float64
	for start, rounds := range r.figures[m] {
		ratios := slices.Clone(rounds)
		for i := range ratios {
			ratios[i] /= other.figures[m][start][i]
		}
		logs = append(logs, math.Log(median(ratios)))
	}
	var mean, squares float64
	n := float64(len(logs))
	for _, v := range logs {
		mean += v / n
	}
	for _, v := range logs {
		squares += (v - mean) * (v - mean)
	}
	value := math.Exp(mean)
	return ratio{value, value * math.Sqrt(squares/n/max(n-1, 1))}
}

// A result is how a build of today's reactor did in a comparison.
type result struct {
	comparison
	ratio
	subject *row
	rival   *row // or nil, if none ran
}

// results leaves out a comparison with a named rival that did not run.
func (t *table) results() (all []result) {
	for _, c := range t.compare {
		for _, r := range t.rows {
			if r.role == subject && (c.against == "" || t.find(c.against) != nil) {
				all = append(all, t.worst(r, c))
			}
		}
	}
	return all
}

// worst compares r with the rival against which it does worst.
func (t *table) worst(r *row, c comparison) result {
	worst := result{comparison: c, subject: r}
	for _, rival := range t.rows {
		if rival.name == c.against || c.against == "" && rival.role == peer {
			v := result{c, r.over(rival, c.metric), r, rival}
			if worst.rival == nil || c.metric.lead(v.value) < c.metric.lead(worst.value) {
				worst = v
			}
		}
	}
	return worst
}

// lead turns a ratio so that more is better.
func (m metric) lead(ratio float64) float64 {
	if m.higher {
		return ratio
	}
	return 1 / ratio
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
