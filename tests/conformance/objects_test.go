package conformance

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestDeviceAndPort(t *testing.T) {
	device := testenv.Device(t)
	assert.Same(t, device, testenv.Device(t))
	info := device.Info()
	for _, limit := range []int{info.Ports, info.MaxQP, info.MaxQueueDepth, info.MaxSGE, info.MaxCQEntries, info.MaxInitiatorDepth} {
		assert.Positive(t, limit, "%+v", info)
	}
	port, err := device.Port(1)
	require.NoError(t, err)
	assert.Equal(t, verbs.PortActive, port.State)
	assert.Equal(t, verbs.LinkEthernet, port.LinkLayer)
	assert.Contains(t, []int{256, 512, 1024, 2048, 4096}, port.ActiveMTU)
	requireLimit(t, errOf(device.Port(0)), "port", 1)
	requireLimit(t, errOf(device.Port(200)), "port", info.Ports)
}

func TestStatedLimitsAreGrantedAndNoMore(t *testing.T) {
	e := newEnd(t)
	info := e.device.Info()
	requireLimit(t, errOf(e.device.NewCQ(info.MaxCQEntries+1, nil)), "entries", info.MaxCQEntries)
	requireLimit(t, errOf(e.device.NewCQ(0, nil)), "entries", 1)
	requireLimit(t, errOf(e.pd.NewMR(0, 0)), "size", 1)
	requireLimit(t, errOf(e.pd.Register(nil, 0)), "size", 1)
	for field, c := range map[string]struct {
		most int
		with func(int) verbs.QPLimits
	}{
		"SendDepth": {info.MaxQueueDepth, func(n int) verbs.QPLimits { return verbs.QPLimits{SendDepth: n} }},
		"RecvDepth": {info.MaxQueueDepth, func(n int) verbs.QPLimits { return verbs.QPLimits{RecvDepth: n} }},
		"SendSGE":   {info.MaxSGE, func(n int) verbs.QPLimits { return verbs.QPLimits{SendSGE: n} }},
		"RecvSGE":   {info.MaxSGE, func(n int) verbs.QPLimits { return verbs.QPLimits{RecvSGE: n} }},
		"Inline":    {info.MaxInline, func(n int) verbs.QPLimits { return verbs.QPLimits{Inline: n} }},
	} {
		requireLimit(t, errOf(e.pd.NewQP(verbs.QPConfig{SendCQ: e.cq, Limits: c.with(c.most + 1)})), field, c.most)
		asked := c.with(min(c.most, 4096))
		got := own(e.pd.NewQP(verbs.QPConfig{SendCQ: e.cq, Limits: asked})).in(t).Limits()
		assert.True(t, got.SendDepth >= asked.SendDepth && got.RecvDepth >= asked.RecvDepth && got.SendSGE >= asked.SendSGE &&
			got.RecvSGE >= asked.RecvSGE && got.Inline >= asked.Inline, "asked %+v, got %+v", asked, got)
	}
	assert.ErrorContains(t, errOf(e.pd.NewQP(verbs.QPConfig{})), "SendCQ")
	assert.ErrorContains(t, errOf(e.pd.NewQP(verbs.QPConfig{Type: 3, SendCQ: e.cq})), "RC or UD")
	assert.ErrorContains(t, errOf(e.pd.NewMR(8, verbs.AccessRemoteWrite)), "needs AccessLocalWrite")
}

func TestRegisteredMemoryStaysTheCallers(t *testing.T) {
	client, server := connected(t)
	memory, err := unix.Mmap(-1, 0, 8192, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	mr := own(server.pd.Register(memory[4090:4100], verbs.AccessLocalWrite)).in(t)
	server.postRecv(1, []verbs.SGE{mr.SGE(0, mr.Len())})
	client.post(verbs.SendWR{Inline: []byte("two pages!")})
	server.succeeds(1, verbs.CompletedRecv)
	require.NoError(t, mr.Close())
	assert.Equal(t, "two pages!", string(memory[4090:4100]))
	require.NoError(t, unix.Munmap(memory))
}

// memlockRole registers too much, as an ordinary user with a low limit.
var memlockRole = testenv.Role{Name: "memlock", Main: func() {
	fmt.Println("result:", func() error {
		err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: 64 << 10})
		p, openErr := verbs.Open(verbs.Auto)
		if err = errors.Join(err, openErr); err != nil {
			return err
		}
		devices, err := p.Devices()
		if err != nil {
			return err
		}
		pd, err := devices[0].NewPD()
		if err == nil && os.Getuid() == 0 {
			err = syscall.Setuid(65534)
		}
		if err != nil {
			return err
		}
		return errOf(pd.NewMR(1<<20, verbs.AccessLocalWrite))
	}())
}}

func TestTheLockedMemoryLimitComesWithItsRemedy(t *testing.T) {
	testenv.Require(t, verbs.CapPinsMemory)
	result := testenv.Start(t, memlockRole.Name).WaitFor("result:")
	assert.Contains(t, result, "only 64 KiB")
	assert.Contains(t, result, "ulimit -l")
}

func readable(t *testing.T, fd int, wait bool) bool {
	timeout := 0
	if wait {
		timeout = int(testenv.Timeout().Milliseconds())
	}
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, timeout)
		if !errors.Is(err, unix.EINTR) {
			require.NoError(t, err)
			return n == 1
		}
	}
}

func TestArmingGivesOneEventForALaterCompletion(t *testing.T) {
	client, server := connected(t)
	deliver := func() {
		server.postRecv(0, nil)
		client.post(verbs.SendWR{})
		require.NoError(t, server.spin())
	}
	deliver()
	assert.False(t, readable(t, server.channel.FD(), false), "not armed")

	require.NoError(t, server.cq.Arm())
	deliver()
	deliver()
	require.True(t, readable(t, server.channel.FD(), true))
	cq, ok, err := server.channel.Next()
	require.NoError(t, err)
	require.True(t, ok)
	assert.Same(t, server.cq, cq)
	_, ok, err = server.channel.Next()
	require.NoError(t, err)
	assert.False(t, ok)
	assert.False(t, readable(t, server.channel.FD(), false))

	assert.ErrorContains(t, own(client.device.NewCQ(1, nil)).in(t).Arm(), "without a completion channel")
}

func TestWaitsEndWithTheirContextAndWorkAfterwards(t *testing.T) {
	client, server := connected(t)
	async := own(client.device.NewAsyncQueue()).in(t)
	for _, wait := range []func(context.Context) error{
		func(ctx context.Context) error { return errOf(server.cq.Wait(ctx, server.polled[:])) },
		func(ctx context.Context) error { return errOf(server.events.Wait(ctx)) },
		func(ctx context.Context) error { return errOf(async.Wait(ctx)) },
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		assert.ErrorIs(t, wait(ctx), context.DeadlineExceeded)
		cancel()
	}
	client.sendTo(server, "later")
}
