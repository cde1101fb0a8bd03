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
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheREADMEsCodeCompiles(t *testing.T) {
	readme, err := os.ReadFile("../README.md")
	require.NoError(t, err)
	programs := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(readme, -1)
	require.NotEmpty(t, programs)
	for _, program := range programs {
		source := filepath.Join(t.TempDir(), "main.go")
		require.NoError(t, os.WriteFile(source, program[1], 0o600))
		output, err := exec.CommandContext(t.Context(), "go", "build", "-o", os.DevNull, source).CombinedOutput()
		require.NoError(t, err, "%s", output)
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

func TestEveryLinkInTheManualLeadsToAFile(t *testing.T) {
	pages, err := fs.Glob(os.DirFS(".."), "docs/*.md")
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	for _, page := range append(pages, "README.md") {
		text, err := os.ReadFile(filepath.Join("..", page))
		require.NoError(t, err)
		for _, link := range regexp.MustCompile(`\]\(([\w./-]*[./][\w-]+)[#)]`).FindAllSubmatch(text, -1) {
			_, err := os.Stat(filepath.Join("..", filepath.Dir(page), string(link[1])))
			assert.NoError(t, err, "in %s", page)
		}
	}
}
