//go:build linux

package qpactor_test

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// separateMappings returns pages that the kernel cannot merge, as it cannot those of different files.
func separateMappings(t testing.TB, count int) (pages [][]byte) {
	t.Helper()
	for range count {
		page, err := syscall.Mmap(-1, 0, 4096, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_SHARED)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, syscall.Munmap(page)) })
		pages = append(pages, page)
	}
	return pages
}

func bytesReadByProcess(t *testing.T) (n int) {
	t.Helper()
	text, err := os.ReadFile("/proc/self/io")
	if err != nil {
		t.Skipf("the kernel does not count reads: %v", err)
	}
	_, err = fmt.Sscanf(string(text), "rchar: %d", &n)
	require.NoError(t, err)
	return n
}

func TestRegisteringDoesNotReadPastOtherMappings(t *testing.T) {
	if testenv.InGuest() || !sys.KernelAtLeast(6, 11) {
		t.Skip("only the embedded provider reads the process's map, and before Linux 6.11 it must read from the top")
	}
	memory, pages := rig.MemoryOn(t, rig.NewLoop(t, loop.Config{})), separateMappings(t, 2000)
	before := bytesReadByProcess(t)
	for _, page := range pages {
		register(t, memory, page, qpactor.AllowRead)
	}
	assert.Less(t, bytesReadByProcess(t)-before, 100*len(pages))
}

func TestARefusedRegistrationNamesItsRemedy(t *testing.T) {
	stack, name := rig.Faulty(t, faulty.Config{})
	devices, err := rig.NewLoop(t, loop.Config{Provider: name}).Provider().Devices()
	require.NoError(t, err)
	pd, err := devices[0].NewPD()
	require.NoError(t, err)
	defer pd.Close()
	huge, err := sys.Reserve(1<<30 + 1<<29)
	require.NoError(t, err)
	defer func() { assert.NoError(t, sys.Unmap(huge)) }()
	if _, limited := sys.LockedMemoryLimit(); limited && testenv.InGuest() {
		t.Skip("the limit on locked memory is the remedy here")
	}
	for _, refusal := range []struct {
		size   int
		errno  syscall.Errno
		remedy string
	}{
		{len(huge), syscall.ENOMEM, "smaller regions"},
		{4096, syscall.ENOMEM, "fewer, larger regions"},
		{4096, syscall.EOPNOTSUPP, "/dev/dax"},
	} {
		stack.FailNth(faulty.Register, 1, refusal.errno)
		_, err := pd.Register(huge[:refusal.size], 0)
		require.ErrorIs(t, err, refusal.errno)
		assert.ErrorContains(t, err, refusal.remedy)
	}
}

func BenchmarkRegisterAmongOtherRegions(b *testing.B) {
	for _, count := range []int{200, 2000, 20_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			memory, pages := rig.MemoryOn(b, rig.NewLoop(b, loop.Config{MemoryLimit: 1 << 30})), separateMappings(b, count)
			for _, page := range pages {
				region, err := memory.Register(page, qpactor.AllowRead)
				require.NoError(b, err)
				defer region.Close()
			}
			for i := 0; b.Loop(); i++ {
				region, err := memory.Register(pages[i*7919%count], qpactor.AllowRead)
				if err != nil || region.Close() != nil {
					b.Fatal("could not register a page, and close it:", err)
				}
			}
		})
	}
}
