package main

import (
	"fmt"
	"math"
	"runtime"
	"strings"
)

func printHeader(rounds int) {
	fmt.Printf("%s, %d cores; Linux %s; %s %s; %d rounds.\n\n",
		procField("/proc/cpuinfo", `model name\s*: (.*)`), runtime.NumCPU(),
		procField("/proc/sys/kernel/osrelease", `(.+)`), runtime.Version(), runtime.GOARCH, rounds)
	fmt.Print("Figures are medians. In brackets is the median over the rounds of reactor's figure divided by that row's.\n\n")
}

func (t *table) print() {
	fmt.Printf("### %s\n\n%s.\n\n", t.name, t.about)
	head := []string{""}
	for _, m := range t.metrics {
		head = append(head, m.name+", "+m.unit)
	}
	lines := [][]string{head}
	ours := t.rows[0]
	for _, r := range t.rows {
		if r.name == "reactor" {
			ours = r
		}
	}
	for _, r := range t.rows {
		line := []string{r.name}
		for _, m := range t.metrics {
			cell := figure(r.median(m))
			if ours.role == subject && r != ours && !m.aside {
				cell += fmt.Sprintf(" (%.2f)", median(ours.ratios(r, m)))
			}
			line = append(line, cell)
		}
		lines = append(lines, line)
	}
	printMarkdown(lines)
}

func printSummary(tables []*table) {
	lines := [][]string{{"workload", "measure", "against", "ratio", "quartiles", "target", "result"}}
	for _, t := range tables {
		for _, v := range t.verdicts() {
			name := t.name
			if v.subject != "reactor" {
				name += " (" + v.subject + ")"
			}
			value, spread := fmt.Sprintf("%.3f", v.value), fmt.Sprintf("%.2f to %.2f", v.low, v.high)
			if v.zero {
				value, spread = figure(v.value)+" "+v.metric.unit, ""
			} else if v.low == v.high { // one round, or all of them pooled
				spread = ""
			}
			goal, result := v.describe()
			lines = append(lines, []string{name, v.metric.name, v.rival, value, spread, goal, result})
		}
	}
	if len(lines) > 1 {
		fmt.Print("### Targets\n\nReactor's figure over the best peer's, unless the target names another.\n\n")
		printMarkdown(lines)
	}
}

func (v verdict) describe() (goal, result string) {
	switch {
	case v.zero:
		goal = "none"
	case v.limit == 0:
		return "", ""
	case v.metric.higher && v.strict:
		goal = fmt.Sprintf("> %.3g", v.limit)
	case v.metric.higher:
		goal = fmt.Sprintf("≥ %.3g", v.limit)
	case v.strict:
		goal = fmt.Sprintf("< %.3g", v.limit)
	default:
		goal = fmt.Sprintf("≤ %.3g", v.limit)
	}
	if v.against != "" {
		goal += " of " + v.against
	}
	if v.met() {
		return goal, "met"
	}
	return goal, "**missed**"
}

// figure formats v to three significant digits or more, with commas.
func figure(v float64) string {
	switch a := math.Abs(v); {
	case a == 0:
		return "0"
	case a < 10:
		return fmt.Sprintf("%.2f", v)
	case a < 100:
		return fmt.Sprintf("%.1f", v)
	}
	s := fmt.Sprintf("%.0f", v)
	for i := len(s) - 3; i > 0 && s[i-1] != '-'; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

// printMarkdown prints a heading and rows, aligned so that they read in a terminal too.
func printMarkdown(lines [][]string) {
	widths := make([]int, len(lines[0]))
	for _, line := range lines {
		for i, cell := range line {
			widths[i] = max(widths[i], len([]rune(cell)))
		}
	}
	for n, line := range lines {
		rule := ""
		for i, cell := range line {
			fmt.Printf("| %-*s ", widths[i], cell)
			rule += "|" + strings.Repeat("-", widths[i]+2)
		}
		fmt.Println("|")
		if n == 0 {
			fmt.Println(rule + "|")
		}
	}
	fmt.Println()
}
