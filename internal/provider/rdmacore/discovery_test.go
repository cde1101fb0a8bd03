//go:build cgo && linux

package rdmacore_test

import (
	"net/netip"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	p "github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/rdmacore"
)

// distantThread runs funcs on a thread whose malloc arena lies 3 GiB above that of the thread which lists devices.
var distantThread = make(chan func())

// startDistantThread comes before any listing. It keeps the caller's thread, which may be the process's first, from being chosen.
func startDistantThread() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	go func() {
		runtime.LockOSThread()
		for f := range distantThread {
			f()
		}
	}()
	distantThread <- func() {}
	must(syscall.Mmap(-1, 0, 3<<30, syscall.PROT_NONE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
}

func TestADeviceOutlivesOneThatComesWithNoHotplugEvent(t *testing.T) {
	const otherAddr = "198.51.100.1"
	r := newRig(t)
	id := must(r.channel().NewID(p.SpaceTCP))
	require.NoError(t, exec.Command("ip", "link", "add", "other", "up", "type", "dummy").Run())
	defer func() { require.NoError(t, exec.Command("ip", "link", "del", "other").Run()) }()
	require.NoError(t, exec.Command("ip", "address", "add", otherAddr+"/24", "dev", "other").Run())

	restore := rdmacore.HideHotplugEvents()
	require.NoError(t, rdmaLink("add", "other", "type", drivers[r.device.Info().Transport], "netdev", "other"))
	bound := make(chan error)
	distantThread <- func() { bound <- id.Bind(netip.MustParseAddrPort(otherAddr + ":0")) }
	assert.NoError(t, <-bound)
	assert.NoError(t, id.Close())
	require.NoError(t, restore())
	assert.Len(t, must(r.stack.Devices()), 2)

	require.NoError(t, rdmaLink("del", "other"))
	require.Equal(t, []p.Device{r.device}, must(r.stack.Devices()))
	r.requireWorks()
}
