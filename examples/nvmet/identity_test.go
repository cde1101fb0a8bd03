package main

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// uuidOfFile serves the file for a moment, and returns the UUID that a host sees.
func uuidOfFile(t *testing.T, path string, flags ...string) []byte {
	t.Helper()
	program := startProgram(t, append([]string{"-file", path, "-size", "1"}, flags...)...)
	h := newHost(t, program.WaitFor("listening"), "nqn.host")
	h.enable(testNQN, 0)
	descriptors := h.get(h.admin, identify(3, 1), 4096)
	require.NoError(t, program.Process.Signal(syscall.SIGTERM))
	require.Zero(t, program.Wait())
	return descriptors[4:20]
}

// A host takes namespaces with one name and one UUID for two paths to one disk.
func TestEachFileUnderOneNameHasAUUIDOfItsOwn(t *testing.T) {
	folder := t.TempDir()
	first, second, moved := filepath.Join(folder, "first"), filepath.Join(folder, "second"), filepath.Join(folder, "moved")
	original := uuidOfFile(t, first)
	assert.NotEqual(t, original, uuidOfFile(t, second), "another file with the same bytes")

	require.NoError(t, os.Rename(first, moved))
	assert.Equal(t, original, uuidOfFile(t, moved), "the same file under another path")

	require.NoError(t, os.Remove(moved))
	assert.NotEqual(t, original, uuidOfFile(t, moved), "a new file, which may have the old one's inode")
}

func TestAFileCanBeGivenItsUUID(t *testing.T) {
	got := uuidOfFile(t, filepath.Join(t.TempDir(), "disk"), "-uuid", "abababab-abab-abab-abab-abababababab")
	assert.Equal(t, bytes.Repeat([]byte{0xab}, 16), got)
}
