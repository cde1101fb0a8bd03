package memmap

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOldAndNewKernelsDescribeMemoryAlike(t *testing.T) {
	page := os.Getpagesize()
	mem, err := unix.Mmap(-1, 0, 5*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(mem)) }()
	require.NoError(t, unix.Mprotect(mem[page:2*page], unix.PROT_READ))
	require.NoError(t, unix.Mprotect(mem[3*page:4*page], unix.PROT_NONE))
	at := func(n int) uintptr { return uintptr(unsafe.Pointer(&mem[0])) + uintptr(n*page) }
	want := []Mapping{
		{Start: at(1), End: at(2), Readable: true, Shared: true, File: true},
		{Start: at(2), End: at(3), Readable: true, Writable: true, Shared: true, File: true},
		{Start: at(3), End: at(4), Shared: true, File: true},
	}

	got, err := Overlapping(mem[2*page-1 : 4*page])
	require.NoError(t, err)
	assert.Equal(t, want, got)
	assert.False(t, got[1].WritesBack(), "shared memory has no storage")

	text, err := os.Open(mapsFile)
	require.NoError(t, err)
	defer text.Close()
	got, err = scan(text, at(2)-1, at(4))
	require.NoError(t, err)
	assert.Equal(t, want, got)
}
