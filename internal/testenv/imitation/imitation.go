// Package imitation builds a C library that stands in for libibverbs and librdmacm, so that the
// real cgo provider can run with no device. It is in no user's build.
//
// The files in csrc imitate the connection manager and the verbs that create, change and destroy
// objects. They are linked with one of two data paths, which post, carry out and poll the work:
// csrc/nic for tests/nics, and csrc/null for the benchmark. Start at csrc/imitation.h, which lists
// what each half offers the other.
package imitation

import (
	"context"
	"embed"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/testenv/cbuild"
)

//go:embed csrc
var sources embed.FS

// DataPath is the part of the library that moves messages.
type DataPath string

const (
	// NIC connects QPs within the process, with the habits of the driver that $IMITATE names.
	NIC DataPath = "nic"
	// Null completes all work at once, and plays the peer of every QP.
	Null DataPath = "null"
)

// Build compiles the library into dir, under the names of both libraries that it stands in for. A
// process uses it if LD_LIBRARY_PATH names dir. The sources are left in dir/csrc.
func (d DataPath) Build(ctx context.Context, dir string) error {
	const library = "libimitation.so"
	// Glob fails only for a malformed pattern.
	controlPath, _ := fs.Glob(sources, "csrc/*.c")
	dataPath, _ := fs.Glob(sources, "csrc/"+string(d)+"/*.c")
	flags := []string{"-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic,-z,defs", "-o", library}
	if err := cbuild.Compile(ctx, sources, dir, slices.Concat(flags, controlPath, dataPath)...); err != nil {
		return err
	}
	for _, name := range []string{"libibverbs.so.1", "librdmacm.so.1"} {
		if err := os.Symlink(library, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}
