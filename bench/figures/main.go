// Command figures writes the benchmark's figures into the manual. It measures nothing.
//
// It reads the files that figures.sh has left in figures/measured. From them it writes the headline
// tables of docs/performance.md, that page's chart, and the tables of all the other rows in
// bench/README.md. Run it in the folder bench.
package main

import (
	"fmt"
	"os"
	"path/filepath"
)

// These paths are relative to the folder bench.
const (
	measuredDir     = "figures/measured"
	methodPage      = "README.md"
	performancePage = "../docs/performance.md"
	chartFile       = "../docs/performance.svg"
)

func main() {
	if err := update("."); err != nil {
		fmt.Fprintln(os.Stderr, "figures:", err)
		os.Exit(1)
	}
}

// update changes no file unless it has the content of all of them.
func update(benchDir string) error {
	files, err := render(benchDir)
	if err != nil {
		return err
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(benchDir, name), []byte(content), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// render returns what each file should hold, by its path.
func render(benchDir string) (map[string]string, error) {
	var reports []report
	for _, d := range devices {
		r, err := readReport(filepath.Join(benchDir, measuredDir, d.name+".jsonl"), d)
		if err != nil {
			return nil, err
		}
		reports = append(reports, r)
	}
	files := map[string]string{chartFile: drawChart(reports)}
	for name, sections := range map[string]sections{
		performancePage: performanceSections(reports),
		methodPage:      methodSections(reports),
	} {
		page, err := os.ReadFile(filepath.Join(benchDir, name))
		if err != nil {
			return nil, err
		}
		files[name], err = sections.fill(string(page))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	return files, nil
}
