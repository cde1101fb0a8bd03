// Package cbuild compiles the C sources that the tests and the benchmark embed.
package cbuild

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
)

// Compiler returns the name of the C compiler, which is $CC or else cc.
func Compiler() string { return cmp.Or(os.Getenv("CC"), "cc") }

// Compile copies sources to dir, and runs the C compiler there with args. It optimizes, because the
// benchmark's baselines are built this way.
func Compile(ctx context.Context, sources fs.FS, dir string, args ...string) error {
	if err := os.CopyFS(dir, sources); err != nil {
		return err
	}
	flags := []string{"-O2", "-g", "-std=gnu2x", "-Wall"}
	cmd := exec.CommandContext(ctx, Compiler(), slices.Concat(flags, args)...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("compile C, which needs gcc 11 or later and rdma-core's headers "+
			"(apt install gcc libibverbs-dev librdmacm-dev): %w\n%s", err, output)
	}
	return nil
}
