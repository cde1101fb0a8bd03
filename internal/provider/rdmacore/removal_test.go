//go:build cgo && linux

package rdmacore_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	p "github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/rdmacore"
)

var drivers = map[p.Transport]string{p.TransportIB: "rxe", p.TransportIWARP: "siw"}

func rdmaLink(args ...string) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if out, err := exec.CommandContext(ctx, "rdma", append([]string{"link"}, args...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("rdma link %v: %w: %s", args, err, out)
	}
	return nil
}

// remove deletes the device, runs react meanwhile, and adds the device again.
func (r *rig) remove(react func()) {
	old, info, netdev := r.device, r.device.Info(), must(r.device.Port(1)).Interface
	driver := drivers[info.Transport]
	restore := func() {
		if !slices.Contains(rdmacore.KernelDevices(), info.Name) {
			require.NoError(r, rdmaLink("add", info.Name, "type", driver, "netdev", netdev))
		}
	}
	r.Cleanup(restore)

	deleted := make(chan error, 1)
	go func() { deleted <- rdmaLink("del", info.Name) }()
	react()
	select {
	case err := <-deleted:
		require.NoError(r, err)
	case <-time.After(patience):
		r.Fatal("rdma link del is still waiting for this process")
	}
	_, err := old.NewPD()
	require.ErrorIs(r, err, syscall.ENODEV)
	devices, _ := r.stack.Devices()
	require.NotContains(r, devices, old)

	restore()
	r.device = newRig(r.T).device
	require.NotSame(r, old, r.device)
}

func (r *rig) requireWorks() {
	client, server := r.connect()
	r.exchange(client, server, 3)
}

func TestRemovalWithNothingOpenLeaksNoDescriptor(t *testing.T) {
	r := newRig(t)
	r.remove(func() {})
	before := len(must(os.ReadDir("/proc/self/fd")))
	r.remove(func() {})
	require.Eventually(t, func() bool { return len(must(os.ReadDir("/proc/self/fd"))) <= before }, patience, time.Millisecond)
	r.requireWorks()
}

// Each listing comes from a new thread, and so from another of malloc's arenas.
func TestADeviceOutlivesOthersThatComeAndGo(t *testing.T) {
	r := newRig(t)
	driver := drivers[r.device.Info().Transport]
	require.NoError(t, exec.Command("ip", "link", "add", "other", "up", "type", "dummy").Run())
	defer func() { require.NoError(t, exec.Command("ip", "link", "del", "other").Run()) }()
	list := func() []p.Device {
		listed := make(chan []p.Device)
		go func() {
			runtime.LockOSThread()
			devices, err := r.stack.Devices()
			assert.NoError(t, err)
			listed <- devices
			<-t.Context().Done()
		}()
		return <-listed
	}
	for range 4 {
		// Arenas that are made after this lie far from those before.
		gap := must(syscall.Mmap(-1, 0, 3<<30, syscall.PROT_NONE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
		defer func() { require.NoError(t, syscall.Munmap(gap)) }()
		require.NoError(t, rdmaLink("add", "other", "type", driver, "netdev", "other"))
		assert.Len(t, list(), 2)
		require.NoError(t, rdmaLink("del", "other"))
		require.Equal(t, []p.Device{r.device}, list())
	}
	r.requireWorks()
}

func TestRemovalWithIdleObjects(t *testing.T) {
	r := newRig(t)
	pd, cq := keep(r, must(r.device.NewPD())), keep(r, must(r.device.NewCQ(8, nil)))
	async := keep(r, must(r.device.NewAsyncQueue()))
	r.remove(func() {
		require.Equal(t, p.AsyncDeviceFatal, next(r, async).Type)
		require.NoError(t, errors.Join(cq.Close(), pd.Close()))
	})
	require.False(t, readable(async.FD(), 0), "a reactor would spin")
	r.requireWorks()
}

func TestWildcardListenerOutlivesRemoval(t *testing.T) {
	r := newRig(t)
	channel := r.channel()
	listener := r.listen(channel, netip.IPv4Unspecified())
	r.remove(func() {})
	require.False(t, readable(channel.FD(), 0), "a reactor would spin")
	client, server := r.connectTo(channel, listener)
	r.exchange(client, server, 3)
}

func TestRemovalReachesEachIDOnce(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	channel := r.channel()
	caller := r.dial(r.listen(channel, netip.IPv4Unspecified()))
	unanswered := keep(r, r.expect(channel, p.EventConnectRequest).ID)

	await := func(channel p.EventChannel, id p.ID) {
		for {
			if event := next(r, channel); event.Type == p.EventDeviceRemoval && event.ID == id {
				return
			}
		}
	}
	r.remove(func() {
		await(channel, unanswered)
		require.NoError(t, unanswered.Close())
		for _, e := range []*end{caller, server} {
			await(e.channel, e.id)
			e.close(r)
		}
		await(client.channel, client.id)
		require.NoError(t, errors.Join(client.qp.Close(), client.cq.Close(), client.events.Close(), client.mr.Close(), client.pd.Close()))
	})
	for {
		event, ok, err := client.channel.Next()
		require.NoError(t, err)
		if !ok {
			break
		}
		require.NotEqual(t, p.EventDeviceRemoval, event.Type)
	}
	r.requireWorks()
}
