package conformance

import (
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMigrationMovesPendingAndLaterEvents(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	old, fresh := client.events, own(cmevents.NewChannel(testenv.Provider(t))).in(t)
	client.dial(server.listen(cmevents.SpaceTCP, testenv.Host()).LocalAddr())
	server.takeRequest()
	server.newQP()
	require.NoError(t, server.id.Accept(server.param))
	require.True(t, readable(t, old.FD(), true))

	require.NoError(t, client.id.Migrate(fresh))
	assert.False(t, readable(t, old.FD(), false))
	require.NoError(t, old.Close())
	client.events = fresh
	assert.Same(t, client.id, client.expect(cmevents.EventEstablished).ID)
	server.expect(cmevents.EventEstablished)
	client.sendTo(server, "moved")
	require.NoError(t, server.id.Disconnect())
	assert.Same(t, client.id, client.expect(cmevents.EventDisconnected).ID)
	assert.ErrorIs(t, fresh.Close(), syscall.EBUSY)
	assert.Error(t, client.id.Migrate(old))
}

func TestARequestCanBeAcceptedOnAnotherChannel(t *testing.T) {
	client, worker, acceptor := newEnd(t), newEnd(t), newEnd(t)
	client.dial(acceptor.listen(cmevents.SpaceTCP, testenv.Host()).LocalAddr())
	worker.id = acceptor.takeRequest().ID
	require.NoError(t, worker.id.Migrate(worker.events))
	worker.accept(client)
	client.sendTo(worker, "handed over")
}

// socketTOS finds this process's TCP socket at a local port.
func socketTOS(t *testing.T, port uint16) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		name, _ := unix.Getsockname(fd)
		if local, ok := name.(*unix.SockaddrInet4); ok && local.Port == int(port) {
			tos, err := unix.GetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS)
			require.NoError(t, err)
			return tos
		}
	}
	require.FailNow(t, "no socket", "at port %d", port)
	return 0
}

func TestTOSAndACKTimeoutTakeEffect(t *testing.T) {
	const tos, timeout = 0x68, 17
	client, server := newEnd(t), newEnd(t)
	client.id = client.newID(cmevents.SpaceTCP)
	require.NoError(t, client.id.SetTOS(tos))
	require.NoError(t, client.id.SetACKTimeout(timeout))
	requireLimit(t, client.id.SetACKTimeout(32), "exponent", 31)
	connect(client, server)
	if isIWARP(t) {
		skipOnDriver(t, "siw", "takes a TOS, but leaves its packets unmarked")
		assert.Equal(t, tos, socketTOS(t, client.id.LocalAddr().Port()))
		return
	}
	assert.EqualValues(t, tos, client.attr().Path.TrafficClass)
	assert.EqualValues(t, tos, server.attr().Path.TrafficClass)
	assert.EqualValues(t, timeout, client.attr().ACKTimeout)
}

func TestRetryCountsReachTheQPs(t *testing.T) {
	if isIWARP(t) {
		t.Skip("iWARP leaves retries to TCP")
	}
	client, server := newEnd(t), newEnd(t)
	client.param.RNRRetryCount = 3
	connect(client, server)
	for e, rnr := range map[*end]uint8{client: 7, server: 3} {
		assert.EqualValues(t, 6, e.attr().RetryCount)
		assert.Equal(t, rnr, e.attr().RNRRetryCount)
	}
	require.NoError(t, server.qp.Modify(verbs.QPAttr{MinRNRTimer: 12}, verbs.AttrMinRNRTimer))
	assert.EqualValues(t, 12, server.attr().MinRNRTimer)
}

func TestReuseAddrSharesAPort(t *testing.T) {
	e, addr := newEnd(t), anyPort(testenv.Host())
	for range 2 {
		id := e.newID(cmevents.SpaceTCP)
		require.NoError(t, id.SetReuseAddr(true))
		require.NoError(t, id.Bind(addr))
		addr = id.LocalAddr()
	}
	exclusive, sharing := e.newID(cmevents.SpaceTCP), e.newID(cmevents.SpaceTCP)
	require.NoError(t, exclusive.Bind(anyPort(testenv.Host())))
	require.NoError(t, sharing.SetReuseAddr(true))
	assert.ErrorIs(t, sharing.Bind(exclusive.LocalAddr()), syscall.EADDRINUSE)
}

func TestIPv6OnlyLeavesThePortToIPv4(t *testing.T) {
	testenv.RequireIPv6(t)
	e := newEnd(t)
	taken := e.newID(cmevents.SpaceTCP)
	require.NoError(t, taken.Bind(anyPort(netip.IPv4Unspecified())))
	bind := func(only bool) error {
		id := e.newID(cmevents.SpaceTCP)
		require.NoError(t, id.SetIPv6Only(only))
		return id.Bind(netip.AddrPortFrom(netip.IPv6Unspecified(), taken.LocalAddr().Port()))
	}
	assert.ErrorIs(t, bind(false), syscall.EADDRINUSE)
	assert.NoError(t, bind(true))
}
