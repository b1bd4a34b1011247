package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
)

// The chart's geometry, in pixels, and its colours.
const (
	chartWidth, chartTop, barPitch = 880, 92, 24
	plotLeft, plotRight            = 400, 810

	ink, faint, grid, ahead, behind = "#1f2328", "#59636e", "#d8dee4", "#1a7fc1", "#d4660f"
)

type bar struct {
	label, rival string
	lead         float64 // more is better
}

// chart draws reactor's lead in each headline comparison. It brings its own
// background, so that it reads on a page of any colour.
func chart(tables []*table) []byte {
	bars := headlines(tables)
	low, high := 0.8, 2.0
	for _, b := range bars {
		low, high = min(low, b.lead/1.1), max(high, b.lead)
	}
	x := func(lead float64) float64 {
		return plotLeft + (plotRight-plotLeft)*math.Log(lead/low)/math.Log(high/low)
	}
	bottom := chartTop + barPitch*len(bars)

	var svg bytes.Buffer
	rect := func(x float64, y int, width float64, height int, fill string) {
		fmt.Fprintf(&svg, `<rect x="%.1f" y="%d" width="%.1f" height="%d" fill="%s"/>`+"\n", x, y, width, height, fill)
	}
	text := func(x float64, y int, fill, attrs, s string) {
		fmt.Fprintf(&svg, `<text x="%.1f" y="%d" fill="%s" %s>%s</text>`+"\n", x, y, fill, attrs, html.EscapeString(s))
	}
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="Helvetica, Arial, sans-serif" font-size="13">`+"\n", chartWidth, bottom+40)
	fmt.Fprintf(&svg, `<rect x="0.5" y="0.5" width="%d" height="%d" rx="8" fill="#fff" stroke="%s"/>`+"\n", chartWidth-1, bottom+39, grid)
	text(20, 32, ink, `font-size="17" font-weight="bold"`, "Reactor against the best peer in each workload")
	text(20, 54, faint, "", "Times the rate, or times less CPU, time or memory. Right of 1× is ahead. Log scale.")
	text(20, chartTop-8, faint, `font-weight="bold"`, "workload and measure")
	text(plotLeft-20, chartTop-8, faint, `font-weight="bold" text-anchor="end"`, "against")
	for tick := math.Exp2(math.Ceil(math.Log2(low))); tick <= high; tick *= 2 {
		rect(x(tick)-0.5, chartTop, 1, bottom-chartTop+4, grid)
		text(x(tick), bottom+20, faint, `text-anchor="middle"`, fmt.Sprintf("%.2g×", tick))
	}
	for i, b := range bars {
		y, colour := chartTop+barPitch*i, ahead
		if b.lead < 1 {
			colour = behind
		}
		text(20, y+16, ink, "", b.label)
		text(plotLeft-20, y+16, faint, `text-anchor="end"`, b.rival)
		rect(x(min(b.lead, 1)), y+5, math.Abs(x(b.lead)-x(1)), 14, colour)
		text(x(max(b.lead, 1))+6, y+16, colour, `font-weight="bold"`, fmt.Sprintf("%.2f×", b.lead))
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}

func headlines(tables []*table) (bars []bar) {
	for _, t := range tables {
		for _, v := range t.results() {
			if v.headline && v.rival != nil && v.subject.name == "reactor" {
				bars = append(bars, bar{t.label + ": " + v.metric.name, v.rival.name, v.metric.lead(v.value)})
			}
		}
	}
	return bars
}
