package rig

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// GPU stands in for device memory. Its pages are mapped twice: once for the test, and once for the
// library to register.
type GPU struct {
	// Bytes is the test's view, as a GPU kernel would have it.
	Bytes  []byte
	file   *os.File
	hidden []byte
}

// NewGPU returns size zeroed bytes.
func NewGPU(t testing.TB, size int) *GPU {
	t.Helper()
	fd, err := unix.MemfdCreate("gpu", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	g := &GPU{file: os.NewFile(uintptr(fd), "gpu")}
	t.Cleanup(func() { _ = g.file.Close() }) // A test may have closed it.
	require.NoError(t, g.file.Truncate(int64(size)))
	for _, view := range []*[]byte{&g.Bytes, &g.hidden} {
		*view, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, unix.Munmap(*view)) })
	}
	return g
}

// ByAddress names the memory by its address, which any kernel device can pin.
func (g *GPU) ByAddress() qpactor.DeviceMemory {
	return qpactor.DeviceMemory{Addr: uintptr(unsafe.Pointer(&g.hidden[0])), Length: len(g.hidden)}
}

// ByDmabuf names the memory by a descriptor, which only the imitated NICs take for a dmabuf.
func (g *GPU) ByDmabuf() qpactor.DeviceMemory {
	return qpactor.DeviceMemory{Dmabuf: g.file, Length: len(g.hidden)}
}

// Hide makes the CPU fault at the address of [GPU.ByAddress]. What has been pinned goes on working,
// but Linux pins the pages no more, so make all grants with rights first.
func (g *GPU) Hide(t testing.TB) {
	t.Helper()
	require.NoError(t, unix.Mprotect(g.hidden, unix.PROT_NONE))
}
