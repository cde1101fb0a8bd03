//go:build linux

package cm_test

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
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

func acceptFailure(e *softtest.End) *provider.AcceptFailure {
	e.T.Helper()
	var failure *provider.AcceptFailure
	require.ErrorAs(e.T, e.Event(provider.EventAcceptFailure).Cause, &failure)
	return failure
}

func TestListenerDropsBadClientsAndCountsThem(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.Request, d.CM.Timeouts.FailureReport = 20*time.Millisecond, time.Millisecond
	server := softtest.NewEnd(t, d)
	addr := server.Listen(provider.SpaceTCP, "127.0.0.1:0")
	for _, says := range []string{"", "MPA ID Req", "GET / HTTP/1.1\r\n\r\n", "MPA ID Req Frame\x10\x02\xff\xff", "MPA ID Req Frame\x10\x02\x00\x09"} {
		p := softtest.DialPeer(t, addr)
		p.Write([]byte(says))
		p.AwaitClose()
		failure := acceptFailure(server)
		assert.Equal(t, 1, failure.Dropped)
		assert.ErrorContains(t, failure.Err, p.Conn.LocalAddr().String())
	}
	server.NoEvent()
}

func TestAHealthCheckIsNotReported(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	addr := server.Listen(provider.SpaceTCP, "127.0.0.1:0")
	require.NoError(t, softtest.DialPeer(t, addr).Conn.Close())
	softtest.DialPeer(t, addr).Write([]byte("GET\r\n"))
	assert.ErrorContains(t, acceptFailure(server), `it sent "GET\r\n"`)
}

func TestSilentClientsMakeWayForAnHonestOne(t *testing.T) {
	const silent = 3000
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if limit.Cur < 2*silent {
		t.Skip("needs more descriptors")
	}
	d := softtest.NewDevice(t)
	d.CM.Timeouts.Request, d.CM.Timeouts.FailureReport = time.Hour, time.Hour
	server := softtest.NewEnd(t, d)
	addr := server.Listen(provider.SpaceTCP, "127.0.0.1:0")
	first := softtest.DialPeer(t, addr)
	for range silent {
		softtest.DialPeer(t, addr)
	}
	request := softtest.SiwRequest()
	softtest.DialPeer(t, addr).Write(request.Append(nil))
	assert.ErrorContains(t, acceptFailure(server), "its place was needed")
	require.NoError(t, server.Event(provider.EventConnectRequest).ID.Close())
	first.AwaitClose()
}

// shortage is a client that was made before the process ran out of descriptors.
type shortage struct {
	test   *testing.T
	client int
	limit  unix.Rlimit
}

func runOutOfDescriptors(t *testing.T) *shortage {
	s := &shortage{test: t}
	var err error
	s.client, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	t.Cleanup(func() { sock.Close(s.client) })
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &s.limit))
	lowestFree, err := unix.Dup(s.client)
	require.NoError(t, err)
	sock.Close(lowestFree)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(lowestFree), Max: s.limit.Max}))
	t.Cleanup(s.stop)
	return s
}

func (s *shortage) stop() { require.NoError(s.test, unix.Setrlimit(unix.RLIMIT_NOFILE, &s.limit)) }

func (s *shortage) knock(addr netip.AddrPort) {
	require.NoError(s.test, sock.Connect(s.client, sock.NewAddress(addr)))
	request := softtest.SiwRequest()
	_, _ = sock.Send(s.client, request.Append(nil), 0) // It may have been turned away already.
}

func TestAClientWaitsOutAShortWantOfDescriptors(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.DescriptorShortage, d.CM.Timeouts.FailureReport = time.Hour, time.Hour
	server := softtest.NewEnd(t, d)
	addr := server.Listen(provider.SpaceTCP, "127.0.0.1:0")
	s := runOutOfDescriptors(t)
	s.knock(addr)
	failure := acceptFailure(server)
	assert.Equal(t, 1, failure.Failed)
	require.ErrorIs(t, failure.Err, syscall.EMFILE)
	require.ErrorContains(t, failure.Err, "ulimit -n")
	s.stop()
	require.NoError(t, server.Event(provider.EventConnectRequest).ID.Close())
}

func TestAClientIsTurnedAwayWhenTheWantOfDescriptorsLasts(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.DescriptorShortage = time.Millisecond
	addr := softtest.NewEnd(t, d).Listen(provider.SpaceTCP, "127.0.0.1:0")
	s := runOutOfDescriptors(t)
	s.knock(addr)
	for deadline := time.Now().Add(softtest.Timeout); ; softtest.AwaitReadable(t, s.client, deadline) {
		if _, errno := sock.Recv(s.client, make([]byte, 1), unix.MSG_DONTWAIT); !sock.Transient(errno) {
			return
		}
	}
}

func TestASilentClientGivesUpItsDescriptor(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.Request, d.CM.Timeouts.DescriptorShortage, d.CM.Timeouts.FailureReport, d.CM.Timeouts.CrowdedRequest = time.Hour, time.Hour, time.Hour, 50*time.Millisecond
	server := softtest.NewEnd(t, d)
	addr := server.Listen(provider.SpaceTCP, "127.0.0.1:0")
	silent, request := softtest.DialPeer(t, addr), softtest.SiwRequest()
	// A later client's request shows that the silent one has been accepted.
	softtest.DialPeer(t, addr).Write(request.Append(nil))
	softtest.Own(server.Event(provider.EventConnectRequest).ID, nil)(t)
	runOutOfDescriptors(t).knock(addr)
	require.ErrorIs(t, acceptFailure(server).Err, syscall.EMFILE)
	require.NoError(t, server.Event(provider.EventConnectRequest).ID.Close())
	silent.AwaitClose()
}

func TestARejectionNamesAnOpeningMessage(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	p := softtest.DialPeer(t, server.Listen(provider.SpaceTCP, "127.0.0.1:0"))
	p.Write((&iwarp.Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTRRead: true}).Append(nil))
	require.NoError(t, softtest.Own(server.Event(provider.EventConnectRequest).ID, nil)(t).Reject([]byte("no")))
	assert.Equal(t, iwarp.Handshake{
		Reply: true, Reject: true, Revision: 2, Enhanced: true, PeerToPeer: true, RTRRead: true, IRD: 1, PrivateData: []byte("no"),
	}, p.Handshake(true))
}

func TestDepthsThatAServerDoesNotNegotiateStayAsAsked(t *testing.T) {
	client := softtest.NewEnd(t, softtest.NewDevice(t))
	p, _ := softtest.ForeignServer(t, client)
	p.Write((&iwarp.Handshake{Reply: true, Revision: 2, Enhanced: true, IRD: iwarp.DepthNotNegotiated, ORD: iwarp.DepthNotNegotiated}).Append(nil))
	granted := client.Event(provider.EventEstablished).Conn
	assert.Equal(t, softtest.Generous().ResponderResources, granted.ResponderResources)
	assert.Equal(t, softtest.Generous().InitiatorDepth, granted.InitiatorDepth)
}
