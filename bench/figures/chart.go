package main

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// These sizes are in pixels.
const (
	chartWidth = 800
	margin     = 20
	plotLeft   = 400
	plotRight  = 720
	// The title, the subtitle and the labels of the scale lie above plotTop.
	plotTop    = 88
	lineHeight = 26
	barHeight  = 14
	// A text's baseline lies textDrop below the middle of its line.
	textDrop = 5
)

// The chart has a background of its own, so that it reads the same on a light page and a dark one.
// Blue and orange stay distinct with the common kinds of colour blindness.
const (
	background   = "#ffffff"
	ink          = "#1f2328"
	faintInk     = "#59636e"
	gridColour   = "#d1d9e0"
	fasterColour = "#3b82c4"
	slowerColour = "#e08a2e"
)

// chart draws each headline's speed as a bar that starts at 1. The scale is logarithmic, so half as
// fast and twice as fast have bars of one length.
type chart struct {
	svg strings.Builder
	// doublings is how far the scale reaches on each side of 1.
	doublings int
}

// drawChart returns the chart of the headlines, as SVG.
func drawChart(reports []report) string {
	c := &chart{doublings: doublingsFor(reports)}
	plotBottom := plotTop
	for _, r := range reports {
		plotBottom += (1 + len(r.compared)) * lineHeight
	}
	height := plotBottom + margin

	c.printf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="Helvetica, Arial, sans-serif" font-size="14" role="img">`, chartWidth, height)
	c.printf(`<title>The speed of rdmaloop as a multiple of each alternative's</title>`)
	c.printf(`<rect width="%d" height="%d" rx="8" fill="%s"/>`, chartWidth, height, background)
	c.text(margin, 26, ink, `font-size="17" font-weight="bold"`, "Speed as a multiple of the alternative's")
	c.text(margin, 48, faintInk, "", "Measured on software devices, and on no NIC. Thin lines span the rounds.")
	c.drawScale(plotBottom)

	y := plotTop + lineHeight/2
	for _, r := range reports {
		c.text(margin, y, ink, `font-weight="bold"`, r.title)
		y += lineHeight
		for _, compared := range r.compared {
			c.drawBar(y, compared)
			y += lineHeight
		}
	}
	c.printf("</svg>")
	return c.svg.String()
}

// doublingsFor returns the reach of the smallest scale that holds every round.
func doublingsFor(reports []report) int {
	reach := 1.0
	for _, r := range reports {
		for _, compared := range r.compared {
			_, least, greatest := compared.speed()
			reach = max(reach, -math.Log2(least), math.Log2(greatest))
		}
	}
	return int(math.Ceil(reach))
}

// x returns the position of a speed on the scale.
func (c *chart) x(speed float64) float64 {
	const middle = (plotLeft + plotRight) / 2
	return middle + math.Log2(speed)/float64(c.doublings)*(plotRight-middle)
}

func (c *chart) drawScale(bottom int) {
	for power := -c.doublings; power <= c.doublings; power++ {
		x := c.x(math.Exp2(float64(power)))
		var label string
		if power < 0 {
			label = fmt.Sprint("1/", 1<<-power)
		} else {
			label = fmt.Sprint(1 << power)
		}
		colour := gridColour
		if power == 0 {
			colour = ink
		}
		c.text(x, plotTop-12, faintInk, `text-anchor="middle"`, label)
		c.line(x, plotTop, x, bottom, colour)
	}
	c.text(plotLeft-margin, plotTop-12, faintInk, `text-anchor="end"`, "slower")
	c.text(chartWidth-margin, plotTop-12, faintInk, `text-anchor="end"`, "faster")
}

// drawBar draws the line of one headline, whose middle is at y.
func (c *chart) drawBar(y int, compared comparison) {
	median, least, greatest := compared.speed()
	colour := fasterColour
	if median < 1 {
		colour = slowerColour
	}
	left := min(c.x(1), c.x(median))
	right := max(c.x(1), c.x(median))
	label := strings.ReplaceAll(compared.load+", against "+compared.baseline, "`", "")

	c.text(margin, y, ink, "", label)
	c.printf(`<rect x="%.1f" y="%d" width="%.1f" height="%d" fill="%s"/>`,
		left, y-barHeight/2, right-left, barHeight, colour)
	c.line(c.x(least), y, c.x(greatest), y, ink)
	c.text(chartWidth-margin, y, ink, `text-anchor="end"`, fmt.Sprintf("%.2f", median))
}

func (c *chart) text(x float64, middle int, colour, attributes, text string) {
	if attributes != "" {
		attributes = " " + attributes
	}
	c.printf(`<text x="%.1f" y="%d" fill="%s"%s>%s</text>`,
		x, middle+textDrop, colour, attributes, html.EscapeString(text))
}

func (c *chart) line(x1 float64, y1 int, x2 float64, y2 int, colour string) {
	c.printf(`<line x1="%.1f" y1="%d" x2="%.1f" y2="%d" stroke="%s"/>`, x1, y1, x2, y2, colour)
}

// printf adds one line to the SVG.
func (c *chart) printf(format string, args ...any) { fmt.Fprintf(&c.svg, format+"\n", args...) }
