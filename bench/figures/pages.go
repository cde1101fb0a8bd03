package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// sections holds the generated parts of a page. The part called x lies between the lines
// <!-- x --> and <!-- end of x -->.
type sections map[string]string

// fill returns the page with each section replaced, and the rest as it was.
func (s sections) fill(page string) (string, error) {
	for name, content := range s {
		begin := "<!-- " + name + " -->\n"
		end := "<!-- end of " + name + " -->"
		before, rest, _ := strings.Cut(page, begin)
		_, after, found := strings.Cut(rest, end)
		if !found {
			return "", fmt.Errorf("the marks around the section %q are missing", name)
		}
		page = before + begin + content + end + after
	}
	return page, nil
}

// performanceSections returns a table of headlines for each device, and the machine that ran them.
func performanceSections(reports []report) sections {
	s := sections{}
	var machines []string
	for _, r := range reports {
		s[r.name] = headlineTable(r.compared)
		if !slices.Contains(machines, r.Machine) {
			machines = append(machines, r.Machine)
		}
	}
	s["machine"] = "The machine had " + strings.Join(machines, "; or, for some tables, ") + ".\n"
	return s
}

func headlineTable(compared []comparison) string {
	var table strings.Builder
	table.WriteString("| Load | rdmaloop | Compared with | Speed |\n|---|---|---|---|\n")
	for _, c := range compared {
		figures := func(side measure.Sample) string {
			return fmt.Sprintf("**%s**, %s", side.Text(c.Metric), side.Text(c.Beside...))
		}
		fmt.Fprintf(&table, "| %s | %s | %s: %s | %s |\n",
			c.load, figures(c.Ours), c.baseline, figures(c.Baseline), measure.RatioText(c.speed()))
	}
	return table.String()
}

// methodSections returns a table for each device of the rows that are no headlines.
func methodSections(reports []report) sections {
	s := sections{}
	for _, r := range reports {
		var section strings.Builder
		section.WriteString(measure.TableHeader)
		for _, row := range r.others {
			section.WriteString(row.TableLine())
		}
		fmt.Fprintf(&section, "\nMeasured by `go run . %s`, with %.1f %% of steal time.\n", r.Flags, r.Steal)
		s[r.name] = section.String()
	}
	return s
}
