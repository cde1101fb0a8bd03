//go:build linux

package soft

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

func (e *end) acceptFailure() *provider.AcceptFailure {
	e.t.Helper()
	var failure *provider.AcceptFailure
	require.ErrorAs(e.t, e.event(provider.EventAcceptFailure).Cause, &failure)
	return failure
}

func TestListenerDropsBadClientsAndCountsThem(t *testing.T) {
	d := testDevice(t)
	d.timeouts.request, d.timeouts.report = 20*time.Millisecond, time.Millisecond
	server := newEnd(t, d)
	addr := server.listen(provider.SpaceTCP, "127.0.0.1:0")
	for _, says := range []string{"", "MPA ID Req", "GET / HTTP/1.1\r\n\r\n", "MPA ID Req Frame\x10\x02\xff\xff", "MPA ID Req Frame\x10\x02\x00\x09"} {
		p := dialPeer(t, addr)
		p.write([]byte(says))
		p.awaitClose()
		failure := server.acceptFailure()
		assert.Equal(t, 1, failure.Dropped)
		assert.ErrorContains(t, failure.Err, p.conn.LocalAddr().String())
	}
	server.noEvent()
}

func TestAHealthCheckIsNotReported(t *testing.T) {
	server := newEnd(t, testDevice(t))
	addr := server.listen(provider.SpaceTCP, "127.0.0.1:0")
	require.NoError(t, dialPeer(t, addr).conn.Close())
	dialPeer(t, addr).write([]byte("GET\r\n"))
	assert.ErrorContains(t, server.acceptFailure(), `it sent "GET\r\n"`)
}

func TestSilentClientsMakeWayForAnHonestOne(t *testing.T) {
	const silent = 3000
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if limit.Cur < 2*silent {
		t.Skip("needs more descriptors")
	}
	d := testDevice(t)
	d.timeouts.request, d.timeouts.report = time.Hour, time.Hour
	server := newEnd(t, d)
	addr := server.listen(provider.SpaceTCP, "127.0.0.1:0")
	first := dialPeer(t, addr)
	for range silent {
		dialPeer(t, addr)
	}
	request := siwRequest()
	dialPeer(t, addr).write(request.Append(nil))
	assert.ErrorContains(t, server.acceptFailure(), "its place was needed")
	require.NoError(t, server.event(provider.EventConnectRequest).ID.Close())
	first.awaitClose()
}

// shortage is a client that was made before the process ran out of descriptors.
type shortage struct {
	t      *testing.T
	client int
	limit  unix.Rlimit
}

func runOutOfDescriptors(t *testing.T) *shortage {
	s := &shortage{t: t}
	var err error
	s.client, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	t.Cleanup(func() { closeSocket(s.client) })
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &s.limit))
	lowestFree, err := unix.Dup(s.client)
	require.NoError(t, err)
	closeSocket(lowestFree)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(lowestFree), Max: s.limit.Max}))
	t.Cleanup(s.end)
	return s
}

func (s *shortage) end() { require.NoError(s.t, unix.Setrlimit(unix.RLIMIT_NOFILE, &s.limit)) }

func (s *shortage) dial(addr netip.AddrPort) {
	require.NoError(s.t, unix.Connect(s.client, sockaddr(addr)))
	request := siwRequest()
	_, _ = rawSend(s.client, request.Append(nil), 0) // It may have been turned away already.
}

func TestAClientWaitsOutAShortWantOfDescriptors(t *testing.T) {
	d := testDevice(t)
	d.timeouts.shortage, d.timeouts.report = time.Hour, time.Hour
	server := newEnd(t, d)
	addr := server.listen(provider.SpaceTCP, "127.0.0.1:0")
	s := runOutOfDescriptors(t)
	s.dial(addr)
	failure := server.acceptFailure()
	assert.Equal(t, 1, failure.Failed)
	require.ErrorIs(t, failure.Err, syscall.EMFILE)
	require.ErrorContains(t, failure.Err, "ulimit -n")
	s.end()
	require.NoError(t, server.event(provider.EventConnectRequest).ID.Close())
}

func TestAClientIsTurnedAwayWhenTheWantOfDescriptorsLasts(t *testing.T) {
	d := testDevice(t)
	d.timeouts.shortage = time.Millisecond
	addr := newEnd(t, d).listen(provider.SpaceTCP, "127.0.0.1:0")
	s := runOutOfDescriptors(t)
	s.dial(addr)
	for deadline := time.Now().Add(patience); ; awaitReadable(t, s.client, deadline) {
		if _, errno := rawRecv(s.client, make([]byte, 1), unix.MSG_DONTWAIT); !transient(errno) {
			return
		}
	}
}

func TestASilentClientGivesUpItsDescriptor(t *testing.T) {
	d := testDevice(t)
	d.timeouts.request, d.timeouts.shortage, d.timeouts.report, d.timeouts.crowded = time.Hour, time.Hour, time.Hour, 50*time.Millisecond
	server := newEnd(t, d)
	addr := server.listen(provider.SpaceTCP, "127.0.0.1:0")
	silent, request := dialPeer(t, addr), siwRequest()
	// A later client's request shows that the silent one has been accepted.
	dialPeer(t, addr).write(request.Append(nil))
	own(server.event(provider.EventConnectRequest).ID, nil)(t)
	runOutOfDescriptors(t).dial(addr)
	require.ErrorIs(t, server.acceptFailure().Err, syscall.EMFILE)
	require.NoError(t, server.event(provider.EventConnectRequest).ID.Close())
	silent.awaitClose()
}

func TestARejectionNamesAnOpeningMessage(t *testing.T) {
	server := newEnd(t, testDevice(t))
	p := dialPeer(t, server.listen(provider.SpaceTCP, "127.0.0.1:0"))
	p.write((&iwarp.Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTRRead: true}).Append(nil))
	require.NoError(t, own(server.event(provider.EventConnectRequest).ID, nil)(t).Reject([]byte("no")))
	assert.Equal(t, iwarp.Handshake{
		Reply: true, Reject: true, Revision: 2, Enhanced: true, PeerToPeer: true, RTRRead: true, IRD: 1, PrivateData: []byte("no"),
	}, p.handshake(true))
}

func TestDepthsThatAServerDoesNotNegotiateStayAsAsked(t *testing.T) {
	client := newEnd(t, testDevice(t))
	p, _ := foreignServer(t, client)
	p.write((&iwarp.Handshake{Reply: true, Revision: 2, Enhanced: true, IRD: iwarp.DepthNotNegotiated, ORD: iwarp.DepthNotNegotiated}).Append(nil))
	granted := client.event(provider.EventEstablished).Conn
	assert.Equal(t, generous().ResponderResources, granted.ResponderResources)
	assert.Equal(t, generous().InitiatorDepth, granted.InitiatorDepth)
}
