// Package cbuild compiles the C sources that the benchmark carries.
package cbuild

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
)

// Compile copies sources to dir and runs the C compiler there with args.
func Compile(ctx context.Context, sources fs.FS, dir string, args ...string) error {
	if err := os.CopyFS(dir, sources); err != nil {
		return err
	}
	flags := []string{"-O2", "-g", "-std=gnu2x", "-Wall"}
	cmd := exec.CommandContext(ctx, cmp.Or(os.Getenv("CC"), "cc"), append(flags, args...)...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("compile the benchmark's C, which needs gcc 11 or later and rdma-core's headers "+
			"(apt install gcc libibverbs-dev librdmacm-dev): %w\n%s", err, output)
	}
	return nil
}
