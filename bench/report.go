package main

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

func machine() string {
	return fmt.Sprintf("%s, %d cores; Linux %s; %s %s", procField("/proc/cpuinfo", `model name\s*: (.*)`), runtime.NumCPU(),
		procField("/proc/sys/kernel/osrelease", `(\d+\.\d+)`), runtime.Version(), runtime.GOARCH)
}

func printHeader(b *bench) {
	fmt.Printf("%s; %d visits of %v after each start.\n\n", machine(), b.rounds, slice)
	fmt.Print("Figures are medians. In brackets is reactor's figure divided by that row's, with its standard error over the starts.\n\n")
}

func (t *table) print() {
	fmt.Printf("### %s\n\n%s. Starts: %d.\n\n", t.name, t.about, t.start)
	head := []string{""}
	for _, m := range t.metrics {
		head = append(head, m.name+", "+m.unit)
	}
	lines, ours := [][]string{head}, t.find("reactor")
	for _, r := range t.rows {
		line := []string{r.name}
		for _, m := range t.metrics {
			cell := figure(r.median(m))
			if ours != nil && r != ours && !m.aside {
				cell += fmt.Sprintf(" (%v)", ours.over(r, m))
			}
			line = append(line, cell)
		}
		lines = append(lines, line)
	}
	printMarkdown(lines)
}

// summary returns a line for each comparison. The name of a peer that was chosen by name,
// and not as the best, is in brackets.
func summary(tables []*table) (lines [][]string) {
	for _, t := range tables {
		for _, v := range t.results() {
			name, m := "`"+t.name+"`", v.metric
			if v.subject.name != "reactor" {
				name += ", " + strings.TrimPrefix(v.subject.name, "reactor-")
			}
			line := []string{name, m.name + ", " + m.unit, figure(v.subject.median(m)), "", "", ""}
			if v.rival != nil {
				line = append(line[:3], v.rival.name, figure(v.rival.median(m)), v.ratio.String())
			}
			if v.against != "" {
				line[3] = "(" + v.against + ")"
			}
			lines = append(lines, line)
		}
	}
	return lines
}

func printSummary(tables []*table) {
	if lines := summary(tables); len(lines) > 0 {
		fmt.Print("### Summary\n\n")
		printMarkdown(append([][]string{{"Workload", "Measure", "Reactor", "Peer", "Its figure", "Ratio"}}, lines...))
	}
}

// update rewrites the machine's description in a Markdown file, and each table row that is
// a description followed by a line of the summary.
func update(path string, tables []*table) error {
	text, err := os.ReadFile(path)
	if err != nil || len(tables) == 0 {
		return err
	}
	for _, line := range summary(tables) {
		peer := `[^(|]*`
		if strings.HasPrefix(line[3], "(") {
			peer = regexp.QuoteMeta(" " + line[3] + " ")
		}
		row := regexp.MustCompile(regexp.QuoteMeta("| "+line[0]+" | "+line[1]+" |") + `[^|]*\|` + peer + `\|.*`)
		text = row.ReplaceAllLiteral(text, []byte("| "+strings.Join(line, " | ")+" |"))
	}
	text = regexp.MustCompile(`(?m)^Machine: .*`).ReplaceAllLiteral(text, []byte("Machine: "+machine()+"."))
	return os.WriteFile(path, text, 0o666)
}

// printCommits prints reactor's figure over each commit's, for the measures of the summary.
func printCommits(tables []*table, commits []commit) {
	lines := [][]string{{"Workload", "Measure"}}
	for _, c := range commits {
		lines[0] = append(lines[0], c.name)
	}
	for _, t := range tables {
		ours := t.find("reactor")
		for _, m := range t.metrics {
			if ours == nil || !slices.ContainsFunc(t.compare, func(c comparison) bool { return c.metric == m }) {
				continue
			}
			line := []string{"`" + t.name + "`", m.name}
			for _, c := range commits {
				cell := ""
				if old := t.find(c.name); old != nil {
					cell = ours.over(old, m).String()
				}
				line = append(line, cell)
			}
			lines = append(lines, line)
		}
	}
	if len(commits) > 0 && len(lines) > 1 {
		fmt.Print("### Commits\n\nToday's figure divided by the commit's.\n\n")
		printMarkdown(lines)
	}
}

func (r ratio) String() string {
	if r.noise == 0 {
		return fmt.Sprintf("%.2f", r.value)
	}
	return fmt.Sprintf("%.2f ±%.2f", r.value, r.noise)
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
