// Package tests holds the checks that belong to no one package.
package tests

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	goBlock     = regexp.MustCompile("(?s)```go\n(.*?)```")
	fencedBlock = regexp.MustCompile("(?s)```.*?```")
	codeSpan    = regexp.MustCompile("`[^`]*`")
	linkTarget  = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading     = regexp.MustCompile(`(?m)^#+ +(.+)$`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// goBlocks returns the code of each Go block on a page, which must have at least one.
func goBlocks(t *testing.T, page string) []string {
	t.Helper()
	var blocks []string
	for _, match := range goBlock.FindAllStringSubmatch(readFile(t, page), -1) {
		blocks = append(blocks, match[1])
	}
	require.NotEmpty(t, blocks)
	return blocks
}

func TestTheREADMEsCodeCompiles(t *testing.T) {
	for _, program := range goBlocks(t, "../README.md") {
		source := filepath.Join(t.TempDir(), "main.go")
		require.NoError(t, os.WriteFile(source, []byte(program), 0o600))
		output, err := exec.CommandContext(t.Context(), "go", "build", "-o", os.DevNull, source).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
}

func TestEveryPathOnTheArchitecturePageExists(t *testing.T) {
	prose := fencedBlock.ReplaceAllString(readFile(t, "../docs/architecture.md"), "")
	paths := 0
	for _, span := range codeSpan.FindAllString(prose, -1) {
		if strings.Contains(span, "/") {
			paths++
			_, err := os.Stat(filepath.Join("..", strings.Trim(span, "`")))
			assert.NoError(t, err)
		}
	}
	require.Positive(t, paths)
}

// The tests of examples/tutorial compile and run that code, so the page cannot drift from it.
func TestTheTutorialQuotesItsExample(t *testing.T) {
	files, err := filepath.Glob("../examples/tutorial/*.go")
	require.NoError(t, err)
	var source string
	for _, file := range files {
		source += readFile(t, file)
	}
	for _, block := range goBlocks(t, "../docs/tutorial.md") {
		if !strings.Contains(source, "\n"+block) {
			t.Errorf("examples/tutorial does not have this code of docs/tutorial.md:\n%s", block)
		}
	}
}

func TestExamplesImportOnlyWhatAUserCan(t *testing.T) {
	checked := 0
	require.NoError(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, "example_test.go") || strings.Contains(path, "/internal/") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		checked++
		for _, imported := range file.Imports {
			assert.NotContains(t, imported.Path.Value, "/internal/", "in %s", path)
		}
		return nil
	}))
	require.Positive(t, checked)
}

func TestEveryLinkLeadsToAFileAndAHeading(t *testing.T) {
	for _, page := range markdownFiles(t) {
		text := codeSpan.ReplaceAllString(prose(t, page), "")
		for _, link := range linkTarget.FindAllStringSubmatch(text, -1) {
			if strings.Contains(link[1], "://") {
				continue
			}
			file, anchor, hasAnchor := strings.Cut(link[1], "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			_, err := os.Stat(target)
			if !assert.NoError(t, err, "in %s", page) {
				continue
			}
			if hasAnchor && filepath.Ext(target) == ".md" {
				assert.Contains(t, anchors(t, target), anchor, "%s links to %s", page, link[1])
			}
		}
	}
}

// markdownFiles returns every Markdown file of the repository.
func markdownFiles(t *testing.T) []string {
	t.Helper()
	var pages []string
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && entry.Name() == ".git" {
			return fs.SkipDir
		}
		if filepath.Ext(path) == ".md" {
			pages = append(pages, path)
		}
		return nil
	}))
	require.NotEmpty(t, pages)
	return pages
}

// prose returns a page without its code blocks, whose lines can look like headings or links.
func prose(t *testing.T, page string) string {
	t.Helper()
	return fencedBlock.ReplaceAllString(readFile(t, page), "")
}

// anchors returns the anchors that GitHub gives a page's headings. It numbers a repeated heading.
func anchors(t *testing.T, page string) []string {
	t.Helper()
	var all []string
	seen := map[string]int{}
	for _, match := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		words := notInAnchor.ReplaceAllString(strings.ToLower(match[1]), "")
		anchor := strings.ReplaceAll(words, " ", "-")
		repeats := seen[anchor]
		seen[anchor]++
		if repeats > 0 {
			anchor += "-" + strconv.Itoa(repeats)
		}
		all = append(all, anchor)
	}
	return all
}
