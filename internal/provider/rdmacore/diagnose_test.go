//go:build cgo && linux

package rdmacore

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDiagnoseNamesTheFirstThingMissing(t *testing.T) {
	root := t.TempDir()
	for _, step := range []struct{ want, mend string }{
		{"no RDMA device", "sys/class/infiniband/mlx5_0"},
		{"mlx5_0, but offers no user-space access; run modprobe ib_uverbs", "sys/class/infiniband_verbs/uverbs0"},
		{"/dev/infiniband/uverbs0 is missing", "dev/infiniband/uverbs0"},
		{"modprobe rdma_ucm", "dev/infiniband/rdma_cm"},
		{"ibverbs-providers", "unrelated"},
	} {
		err := diagnose(root, syscall.ENODEV)
		require.ErrorContains(t, err, step.want)
		require.ErrorIs(t, err, syscall.ENODEV)
		path := filepath.Join(root, step.mend)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, nil, 0o600))
	}
	if os.Geteuid() != 0 {
		require.NoError(t, os.Chmod(filepath.Join(root, "dev/infiniband/uverbs0"), 0))
		require.ErrorIs(t, diagnose(root, syscall.ENODEV), os.ErrPermission)
	}
	require.Equal(t, syscall.EMFILE, diagnose(root, syscall.EMFILE))
}

func TestMissingLibraryNamesThePackages(t *testing.T) {
	_, err := load(0, "libabsent.so.1")
	require.ErrorContains(t, err, "libabsent.so.1: cannot open")
	require.ErrorContains(t, err, "apt install libibverbs1")
	require.ErrorContains(t, err, "dnf install")
}
