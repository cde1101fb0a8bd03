package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
)

const (
	// guestHost is the address of the guest's Soft-RoCE device.
	guestHost           = "192.0.2.1"
	guestTimeoutSeconds = "1800"
)

// runInGuest boots a guest, and runs this program again there for the one part.
func (s *settings) runInGuest(ctx context.Context, p part, stdout, stderr io.Writer) error {
	// The guest sees a program's folder read-only. The program is copied so that this is not a
	// folder such as /tmp.
	self := filepath.Join(s.dir, "bench")
	if err := copySelf(self); err != nil {
		return err
	}
	if err := s.buildEcho(ctx); err != nil {
		return err
	}
	// The guest has one stream for both outputs. The table goes through a shared folder, so that it
	// stays apart from the progress lines.
	share := cmp.Or(s.ProfileDir, filepath.Join(s.dir, "share-"+p.name))
	if err := os.MkdirAll(share, 0o755); err != nil {
		return err
	}
	table := filepath.Join(share, "table.md")
	defer func() { _ = os.Remove(table) }()

	redirect := []string{"sh", "-c", `"$@" >"$GUEST_SHARE/table.md"`, "sh"}
	// These override the user's flags, because of two settings of a flag the later one counts.
	overrides := []string{"-parts", p.name, "-host", guestHost, "-cecho", s.cEcho, "-cpuprofile", s.ProfileDir}
	cmd := exec.CommandContext(ctx, s.guest, slices.Concat(redirect, []string{self}, s.args, overrides)...)
	timeout := cmp.Or(os.Getenv("GUEST_TIMEOUT"), guestTimeoutSeconds)
	cmd.Env = append(os.Environ(), "GUEST_SHARE="+share, "GUEST_TIMEOUT="+timeout)
	cmd.Stdout = stderr
	cmd.Stderr = stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	runErr := cmd.Run()

	// A run that failed may still have measured some rows.
	text, err := os.ReadFile(table)
	if err == nil {
		_, err = stdout.Write(text)
	}
	if runErr != nil {
		return fmt.Errorf("in the guest (with an RDMA device, use -host instead): %w", runErr)
	}
	return err
}

func copySelf(to string) error {
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	return os.WriteFile(to, program, 0o700)
}
