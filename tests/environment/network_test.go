package environment_test

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// These tests change the guest's network under running endpoints.

var roaming, usurper = netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("203.0.113.2")

func requireGuestUD(t *testing.T) {
	t.Helper()
	testenv.RequireGuest(t)
	testenv.Require(t, verbs.CapUD)
}

func ip(t *testing.T, format string, args ...any) {
	t.Helper()
	output, err := exec.Command("ip", strings.Fields(fmt.Sprintf(format, args...))...).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// rowOf returns the address's row in the device's GID table, or -1.
func rowOf(t *testing.T, addr netip.Addr) int {
	port, _ := testenv.Device(t).Port(1)
	for _, entry := range port.GIDs {
		if entry.GID.Addr() == addr {
			return int(entry.Index)
		}
	}
	return -1
}

func addAddress(t *testing.T, addr netip.Addr) {
	t.Helper()
	ip(t, "address add %s/32 dev eth0", addr)
	t.Cleanup(func() { _ = exec.Command("ip", "address", "del", addr.String()+"/32", "dev", "eth0").Run() }) // The test may have.
	testenv.Eventually(t, func() bool { return rowOf(t, addr) >= 0 })
}

func removeAddress(t *testing.T, addr netip.Addr) {
	t.Helper()
	ip(t, "address del %s/32 dev eth0", addr)
	testenv.Eventually(t, func() bool { return rowOf(t, addr) < 0 })
}

// speaker is anything whose datagrams should come back to it.
type speaker struct {
	send  func([]byte) error
	heard chan string
}

// requireHeard repeats word, since datagrams may be lost while the network changes.
func (s speaker) requireHeard(t *testing.T, word string) {
	t.Helper()
	testenv.Eventually(t, func() bool {
		for len(s.heard) > 0 {
			if <-s.heard == word {
				return true
			}
		}
		_ = s.send([]byte(word)) // A failure shows as silence.
		return false
	}, "%q was never heard", word)
}

func TestDatagramsCarryOnWhenAnAddressGoesAndComesBack(t *testing.T) {
	requireGuestUD(t)
	addAddress(t, roaming)
	l := rig.NewLoop(t, loop.Config{})
	echo := qpactor.EndpointHandler{OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) { _ = e.Send(d.From, d.Data) }}
	dial := func(from, to netip.Addr) (*qpactor.Endpoint, speaker) {
		ln, err := qpactor.ListenEndpoints(l, netip.AddrPortFrom(to, 0).String(), qpactor.EndpointConfig{}, echo)
		require.NoError(t, err)
		heard := make(chan string, 1<<16)
		e := rig.DialEndpoint(t, l, ln.Addr().String(), qpactor.EndpointConfig{LocalAddr: from}, qpactor.EndpointHandler{
			OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
				assert.Equal(t, e.Peer(), d.From, "one peer has two values")
				heard <- string(d.Data)
			},
		})
		return e, speaker{func(data []byte) error { return e.Send(e.Peer(), data) }, heard}
	}
	_, toServer := dial(testenv.Host(), roaming)
	client, fromClient := dial(roaming, testenv.Host())

	heard := make(chan string, 1<<16)
	member, err := mcast.Open(l, mcast.Config{LocalAddr: roaming}, mcast.Handler{
		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) {
			assert.Equal(t, roaming, d.From.Addr())
			heard <- string(d.Data)
		},
	})
	require.NoError(t, err)
	speakers := []speaker{toServer, fromClient, {rig.Join(t, member, testenv.MulticastGroup(), mcast.JoinConfig{}).Publish, heard}}
	for _, s := range speakers {
		s.requireHeard(t, "before")
	}

	row := rowOf(t, roaming)
	removeAddress(t, roaming)
	testenv.Eventually(t, func() bool {
		return errors.Is(errors.Join(client.Send(client.Peer(), nil), client.Flush(t.Context())), syscall.EADDRNOTAVAIL)
	}, "a send does not name the missing address")
	addAddress(t, usurper)
	addAddress(t, roaming)
	require.NotEqual(t, row, rowOf(t, roaming))
	for _, s := range speakers {
		s.requireHeard(t, "after")
	}
}

// roamer opens an endpoint, and prints how it ends.
func roamer() {
	ended := make(chan error, 1)
	l, err := loop.New(loop.Config{})
	if err == nil {
		defer l.Close()
		_, err = qpactor.OpenEndpoint(l, qpactor.EndpointConfig{LocalAddr: roaming}, qpactor.EndpointHandler{
			OnClose: func(_ *qpactor.Endpoint, err error) { ended <- err },
		})
	}
	fmt.Println("open:", outcome(err))
	if err == nil {
		fmt.Println("ended:", <-ended)
	}
}

func TestAnEndpointEndsWhenItsAddressPassesToAnotherDevice(t *testing.T) {
	requireGuestUD(t)
	addAddress(t, roaming)
	device, netdev, _ := testenv.AddDownDevice(t)
	ip(t, "link set %s up", netdev)
	child := testenv.Start(t, "roamer")
	require.Equal(t, "ok", child.WaitFor("open:"))
	ip(t, "address del %s/32 dev eth0", roaming)
	ip(t, "address add %s/32 dev %s", roaming, netdev)
	require.Contains(t, child.WaitFor("ended:"), "its address has moved from rxe0 to port 1 of "+device)
	require.Zero(t, child.Wait())
}

func TestDatagramsToSilentHostsDoNotHoldUpOneToALiveHost(t *testing.T) {
	requireGuestUD(t)
	// Without ARP a dummy link finds every neighbour at once.
	ip(t, "link set eth0 arp on")
	t.Cleanup(func() { ip(t, "link set eth0 arp off") })
	l, arrived := rig.NewLoop(t, loop.Config{}), make(chan uint64, 1)
	e := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
	live := rig.PeerOf(t, e, rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(*qpactor.Endpoint, qpactor.Datagram) { arrived <- e.Stats().Unsent },
	}))
	const silent = 40
	for i := range byte(silent) {
		to, err := e.PeerAt(netip.AddrFrom4([4]byte{192, 0, 2, 100 + i}), live.QPNumber, live.QKey)
		require.NoError(t, err)
		require.NoError(t, e.Send(to, nil))
	}
	require.NoError(t, e.Send(live, nil))
	// Each silent host takes a second to fail. In a queue, most would have failed first.
	require.Less(t, testenv.Receive(t, arrived), uint64(silent/2), "datagrams that had failed by then")
	require.Error(t, e.Flush(testenv.Context(t)))
	require.EqualValues(t, silent, e.Stats().Unsent)
}

func TestADiallersDatagramsHaveTheAdministratorsTrafficClass(t *testing.T) {
	requireGuestUD(t)
	const class = 96
	configure := func(script string) {
		output, err := exec.Command("unshare", "--mount", "sh", "-ec",
			"mount -t configfs none /run; cd /run/rdma_cm; "+script).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	configure(fmt.Sprintf("mkdir rxe0; echo %d >rxe0/ports/1/default_roce_tos", class))
	t.Cleanup(func() { configure("echo 0 >rxe0/ports/1/default_roce_tos; rmdir rxe0") })
	l := rig.NewLoop(t, loop.Config{})
	e := rig.DialEndpoint(t, l, rig.ListenEndpoints(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{}), qpactor.EndpointConfig{}, qpactor.EndpointHandler{})

	// Only a bare QP shows the network header.
	channel := open(cmevents.NewChannel(l.Provider()))(t)
	id, pd := open(channel.NewID(cmevents.SpaceUDP))(t), open(testenv.Device(t).NewPD())(t)
	require.NoError(t, id.Bind(netip.AddrPortFrom(testenv.Host(), 0)))
	cq, mr := open(pd.Device().NewCQ(32, open(pd.Device().NewCompChannel())(t)))(t), open(pd.NewMR(64, verbs.AccessLocalWrite))(t)
	qp := open(id.NewQP(pd, verbs.QPConfig{Type: verbs.UD, SendCQ: cq}))(t)
	_, err := qp.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{mr.SGE(0, 64)}})
	require.NoError(t, err)

	to := e.Peer()
	to.QPNumber = qp.Number()
	require.NoError(t, e.Send(to, nil))
	_, err = cq.Wait(testenv.Context(t), make([]verbs.Completion, 1))
	require.NoError(t, err)
	header, err := verbs.ParseUDHeader(mr.Bytes())
	require.NoError(t, err)
	require.EqualValues(t, class, header.TrafficClass)
}

// open checks a constructor's results, and closes the object when the test ends.
func open[T io.Closer](object T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, object.Close()) })
		return object
	}
}
