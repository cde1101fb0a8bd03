package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	firstLine = `{"machine": "2 cores", "flags": "-parts c", "steal": 0.25}`
	timeLine  = `{"name": "rtt", "part": "c", "ratio": 0.5, "least": 0.4, "greatest": 0.8, "metric": "µs median",
		"beside": ["µs CPU"], "ours": {"µs median": 10, "µs CPU": 30}, "baseline": {"µs median": 20, "µs CPU": 25}}`
	rateLine = `{"name": "rate", "part": "c", "ratio": 0.5, "least": 0.2, "greatest": 0.6, "metric": "a second",
		"beside": ["µs CPU"], "ours": {"a second": 100, "µs CPU": 4}, "baseline": {"a second": 200, "µs CPU": 2}}`
	// This row has a headline's name, in another part.
	otherLine = `{"name": "rate", "part": "rpc", "case": "Calls", "label": "gRPC", "ratio": 3, "least": 3,
		"greatest": 3, "metric": "a second", "ours": {"a second": 9}, "baseline": {"a second": 3}}`
)

var testDevice = device{name: "soft", title: "A <soft> device", headlines: []headline{
	{part: "c", row: "rtt", load: "A round trip", baseline: "`net.Conn`"},
	{part: "c", row: "rate", load: "Echoes", baseline: "gnet"},
}}

func testReports(t *testing.T) []report {
	t.Helper()
	r, err := parseReport(strings.NewReader(firstLine+otherLine+rateLine+timeLine), testDevice)
	require.NoError(t, err)
	return []report{r}
}

func TestAHeadlinesSpeedIsAboveOneOnlyIfItIsFaster(t *testing.T) {
	assert.Equal(t, sections{
		"machine": "The machine had 2 cores.\n",
		"soft": "| Load | rdmaloop | Compared with | Speed |\n|---|---|---|---|\n" +
			"| A round trip | **10 µs median**, 30 µs CPU | `net.Conn`: **20 µs median**, 25 µs CPU " +
			"| **2.00** (1.25 to 2.50) |\n" +
			"| Echoes | **100 a second**, 4 µs CPU | gnet: **200 a second**, 2 µs CPU | **0.50** (0.20 to 0.60) |\n",
	}, performanceSections(testReports(t)))
}

func TestTheMethodPageGetsOnlyTheOtherRows(t *testing.T) {
	assert.Equal(t, sections{
		"soft": "| Row | Case | rdmaloop | Baseline | Ratio |\n|---|---|---|---|---|\n" +
			"| `rate` | Calls | 9 a second | gRPC: 3 a second | **3.00** |\n" +
			"\nMeasured by `go run . -parts c`, with 0.2 % of steal time.\n",
	}, methodSections(testReports(t)))
}

func TestEachMachineIsNamedOnce(t *testing.T) {
	on := func(machine string) report { return report{conditions: conditions{Machine: machine}} }
	got := performanceSections([]report{on("2 cores"), on("8 cores"), on("2 cores")})
	assert.Equal(t, "The machine had 2 cores; or, for some tables, 8 cores.\n", got["machine"])
}

func TestBadMeasurementsAreRefused(t *testing.T) {
	for complaint, lines := range map[string]string{
		"EOF":                             "",
		"does not name the machine":       timeLine + rateLine,
		`row "rate" of part c is missing`: firstLine + timeLine + otherLine,
		"not positive":                    firstLine + `{"name": "rtt", "part": "c"}`,
		"invalid character":               firstLine + "| a table |",
	} {
		_, err := parseReport(strings.NewReader(lines), testDevice)
		assert.ErrorContains(t, err, complaint)
	}
}

func TestFillChangesOnlyWhatLiesBetweenTheMarks(t *testing.T) {
	s := sections{"a": "new\n"}
	page, err := s.fill("above\n<!-- a -->\nold\n<!-- end of a -->\nbelow\n")
	require.NoError(t, err)
	assert.Equal(t, "above\n<!-- a -->\nnew\n<!-- end of a -->\nbelow\n", page)

	for _, broken := range []string{"<!-- a -->\n", "<!-- end of a -->\n", "<!-- end of a -->\n<!-- a -->\n"} {
		_, err := s.fill(broken)
		assert.ErrorContains(t, err, `section "a"`)
	}
}

func TestTheChartDrawsEqualWinsAndLossesAlike(t *testing.T) {
	var svg struct {
		Texts []string `xml:"text"`
		Rects []struct {
			X     float64 `xml:"x,attr"`
			Width float64 `xml:"width,attr"`
			Fill  string  `xml:"fill,attr"`
		} `xml:"rect"`
	}
	require.NoError(t, xml.Unmarshal([]byte(drawChart(testReports(t))), &svg))
	require.Len(t, svg.Rects, 3)
	assert.Equal(t, background, svg.Rects[0].Fill)

	win, loss := svg.Rects[1], svg.Rects[2]
	assert.Equal(t, []string{fasterColour, slowerColour}, []string{win.Fill, loss.Fill})
	assert.Positive(t, win.Width)
	assert.InDelta(t, win.Width, loss.Width, 0.11)
	assert.InDelta(t, win.X, loss.X+loss.Width, 0.11)
	assert.Subset(t, svg.Texts, []string{"A <soft> device", "A round trip, against net.Conn", "2.00", "0.50"})
	assert.Contains(t, svg.Texts, "1/8", "the scale must hold the slowest round")
	assert.NotContains(t, svg.Texts, "1/16")
}

func TestTheManualHasTheLatestFigures(t *testing.T) {
	files, err := render("..")
	require.NoError(t, err)
	require.Len(t, files, 3)
	for name, want := range files {
		got, err := os.ReadFile(filepath.Join("..", name))
		require.NoError(t, err)
		assert.Equal(t, want, string(got), "run go run ./figures in the folder bench")
	}
}

func TestUpdateWritesEveryFileOrNone(t *testing.T) {
	root := t.TempDir()
	bench := filepath.Join(root, "bench")
	require.NoError(t, os.CopyFS(filepath.Join(bench, measuredDir), os.DirFS("measured")))
	require.NoError(t, os.Mkdir(filepath.Join(root, "docs"), 0o755))
	var marks strings.Builder
	for _, name := range []string{"machine", "null", "shared", "tcp", "kernel"} {
		marks.WriteString("<!-- " + name + " -->\n<!-- end of " + name + " -->\n")
	}
	require.NoError(t, os.WriteFile(filepath.Join(bench, performancePage), []byte(marks.String()), 0o600))

	require.ErrorIs(t, update(bench), os.ErrNotExist)
	assert.NoFileExists(t, filepath.Join(bench, chartFile))

	require.NoError(t, os.WriteFile(filepath.Join(bench, methodPage), []byte(marks.String()), 0o600))
	require.NoError(t, update(bench))
	for name, want := range map[string]string{performancePage: "| Load |", methodPage: "| Row |", chartFile: "<svg"} {
		got, err := os.ReadFile(filepath.Join(bench, name))
		require.NoError(t, err)
		assert.Contains(t, string(got), want)
	}
}
