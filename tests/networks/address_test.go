package networks

import (
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// service is connections or datagrams. Its servers answer a message with the address that its sender has.
type service struct {
	listen func(l *loop.Loop, address string, family cmevents.Family) (*qpactor.Listener, error)
	ask    func(t *testing.T, l *loop.Loop, address string, family cmevents.Family) (seen netip.Addr, err error)
}

var connections = service{
	listen: func(l *loop.Loop, address string, family cmevents.Family) (*qpactor.Listener, error) {
		return qpactor.Listen(l, address, qpactor.Config{Family: family}, qpactor.Handler{
			OnMessage: func(c *qpactor.Conn, _ qpactor.Message) {
				rig.Echo(c, qpactor.Message{Data: []byte(c.RemoteAddr().Addr().String())})
			},
		})
	},
	ask: func(t *testing.T, l *loop.Loop, address string, family cmevents.Family) (netip.Addr, error) {
		answers := rig.NewRecorder()
		c, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{Family: family}, answers.Handler())
		if err != nil {
			return netip.Addr{}, err
		}
		require.NoError(t, c.Send(nil))
		return netip.ParseAddr(string(testenv.Receive(t, answers.Messages, "the answer")))
	},
}

var datagrams = service{
	listen: func(l *loop.Loop, address string, family cmevents.Family) (*qpactor.Listener, error) {
		var asker atomic.Value
		return qpactor.ListenEndpoints(l, address, qpactor.EndpointConfig{Family: family}, qpactor.EndpointHandler{
			OnRequest: func(r *qpactor.EndpointRequest) {
				asker.Store(r.RemoteAddr().Addr().String())
				_, _ = r.Accept(nil) // The dial shows a failure.
			},
			OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) { _ = e.Send(d.From, []byte(asker.Load().(string))) },
		})
	},
	ask: func(t *testing.T, l *loop.Loop, address string, family cmevents.Family) (netip.Addr, error) {
		answers := make(chan string, 1)
		e, err := qpactor.DialEndpoint(testenv.Context(t), l, address, qpactor.EndpointConfig{Family: family}, qpactor.EndpointHandler{
			OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { answers <- string(d.Data) },
		})
		if err != nil {
			return netip.Addr{}, err
		}
		require.NoError(t, e.Send(e.Peer(), nil))
		return netip.ParseAddr(testenv.Receive(t, answers, "the answer"))
	},
}

func withEachService(t *testing.T, test func(t *testing.T, l *loop.Loop, s service)) {
	testenv.RequireIPv6(t)
	t.Run("RC", func(t *testing.T) { test(t, rig.NewLoop(t, loop.Config{}), connections) })
	t.Run("UD", func(t *testing.T) {
		testenv.Require(t, verbs.CapUD)
		test(t, rig.NewLoop(t, loop.Config{}), datagrams)
	})
}

func at(host string, ln *qpactor.Listener) string {
	return net.JoinHostPort(host, strconv.Itoa(int(ln.Addr().Port())))
}

func TestAListenerTakesTheFamiliesThatItsAddressMeans(t *testing.T) {
	withEachService(t, func(t *testing.T, l *loop.Loop, s service) {
		for _, c := range []struct {
			address    string
			family     cmevents.Family
			ipv4, ipv6 bool
		}{
			{":0", cmevents.AnyFamily, true, true},
			{"[::]:0", cmevents.AnyFamily, true, true},
			{"0.0.0.0:0", cmevents.AnyFamily, true, false},
			{":0", cmevents.IPv4, true, false},
			{":0", cmevents.IPv6, false, true},
		} {
			ln, err := s.listen(l, c.address, c.family)
			require.NoError(t, err)
			for host, taken := range map[netip.Addr]bool{testenv.Host(): c.ipv4, testenv.Host6(): c.ipv6} {
				seen, err := s.ask(t, l, at(host.String(), ln), cmevents.AnyFamily)
				assert.Equal(t, taken, err == nil, "%v from %s: %v", c, host, err)
				if taken {
					assert.Equal(t, host, seen)
				}
			}
			_, err = s.ask(t, l, ln.Addr().String(), cmevents.AnyFamily)
			assert.NoError(t, err, "%v at its own Addr", c)
			require.NoError(t, ln.Close())
		}
	})
}

func TestALinkLocalAddressWorksWithItsZone(t *testing.T) {
	withEachService(t, func(t *testing.T, l *loop.Loop, s service) {
		host := testenv.LinkLocal(t)
		for _, address := range []string{netip.AddrPortFrom(host, 0).String(), ":0"} {
			ln, err := s.listen(l, address, cmevents.AnyFamily)
			require.NoError(t, err)
			seen, err := s.ask(t, l, at(host.String(), ln), cmevents.AnyFamily)
			require.NoError(t, err)
			assert.Equal(t, host, seen)
		}
	})
}

func TestADialTriesEachAddressOfAName(t *testing.T) {
	withEachService(t, func(t *testing.T, l *loop.Loop, s service) {
		name := testenv.Name(t, testenv.Host6(), testenv.Host())
		for host, other := range map[netip.Addr]cmevents.Family{testenv.Host(): cmevents.IPv6, testenv.Host6(): cmevents.IPv4} {
			ln, err := s.listen(l, netip.AddrPortFrom(host, 0).String(), cmevents.AnyFamily)
			require.NoError(t, err)
			before := l.Stats().FailedDials
			seen, err := s.ask(t, l, at(name, ln), cmevents.AnyFamily)
			require.NoError(t, err)
			assert.Equal(t, host, seen)
			assert.Equal(t, before, l.Stats().FailedDials, "a dial that works in the end has not failed")

			_, err = s.ask(t, l, at(name, ln), other)
			require.Error(t, err)
			require.NoError(t, ln.Close())
		}
	})
}

func TestADialThatFailsAtEveryAddressNamesEach(t *testing.T) {
	testenv.RequireIPv6(t)
	l, closed := rig.NewLoop(t, loop.Config{}), testenv.ClosedAddr(t)
	address := net.JoinHostPort(testenv.Name(t, testenv.Host6(), testenv.Host()), strconv.Itoa(int(closed.Port())))
	_, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{}, qpactor.Handler{})
	require.ErrorIs(t, err, cmevents.ErrNoListener)
	assert.ErrorContains(t, err, closed.String())
	assert.ErrorContains(t, err, netip.AddrPortFrom(testenv.Host6(), closed.Port()).String())
	assert.EqualValues(t, 1, l.Stats().FailedDials)
}

func TestARefusalWithAReasonIsNotAskedAgainElsewhere(t *testing.T) {
	testenv.RequireIPv6(t)
	l := rig.NewLoop(t, loop.Config{})
	var requests atomic.Int32
	ln, err := qpactor.Listen(l, ":0", qpactor.Config{}, qpactor.Handler{OnRequest: func(*qpactor.Request) { requests.Add(1) }})
	require.NoError(t, err)
	_, err = qpactor.Dial(testenv.Context(t), l, at(testenv.Name(t, testenv.Host6(), testenv.Host()), ln), qpactor.Config{}, qpactor.Handler{})
	require.ErrorIs(t, err, cmevents.ErrRejected)
	assert.EqualValues(t, 1, requests.Load())
}

func TestASilentAddressLeavesTimeForTheNext(t *testing.T) {
	requireSockets(t)
	testenv.RequireIPv6(t)
	l, silent := rig.NewLoop(t, loop.Config{}), testenv.SilentAddr(t)
	ln, err := qpactor.Listen(l, netip.AddrPortFrom(testenv.Host6(), silent.Port()).String(), qpactor.Config{}, qpactor.Handler{})
	require.NoError(t, err)
	address := at(testenv.Name(t, testenv.Host6(), testenv.Host()), ln)
	c := rig.Dial(t, l, address, qpactor.Config{HandshakeTimeout: 4 * time.Second}, qpactor.Handler{})
	assert.Equal(t, ln.Addr(), c.RemoteAddr())
}

func TestADialFromAnAddressKeepsToItsFamily(t *testing.T) {
	testenv.RequireIPv6(t)
	l := rig.NewLoop(t, loop.Config{})
	ln, err := connections.listen(l, ":0", cmevents.AnyFamily)
	require.NoError(t, err)
	name := testenv.Name(t, testenv.Host6(), testenv.Host())
	c := rig.Dial(t, l, at(name, ln), qpactor.Config{LocalAddr: testenv.Host6()}, qpactor.Handler{})
	assert.Equal(t, testenv.Host6(), c.RemoteAddr().Addr())
}

func TestAnEndpointResolvesANameInItsOwnFamily(t *testing.T) {
	testenv.RequireIPv6(t)
	testenv.Require(t, verbs.CapUD)
	l := rig.NewLoop(t, loop.Config{})
	ln, err := datagrams.listen(l, ":0", cmevents.AnyFamily)
	require.NoError(t, err)
	name := testenv.Name(t, testenv.Host6(), testenv.Host())
	for _, host := range []netip.Addr{testenv.Host(), testenv.Host6()} {
		e, err := qpactor.OpenEndpoint(l, qpactor.EndpointConfig{LocalAddr: host}, qpactor.EndpointHandler{})
		require.NoError(t, err)
		peer, _, err := e.Resolve(testenv.Context(t), at(name, ln), nil)
		require.NoError(t, err)
		assert.Equal(t, host, peer.Addr())
	}
}

func TestAPortThatIsBoundToAnotherAddressIsNotBlamedOnTheApplicationAlone(t *testing.T) {
	withEachService(t, func(t *testing.T, l *loop.Loop, s service) {
		ln, err := s.listen(l, netip.AddrPortFrom(testenv.Host6(), 0).String(), cmevents.AnyFamily)
		require.NoError(t, err)
		_, err = s.ask(t, l, at(testenv.Host().String(), ln), cmevents.AnyFamily)
		assert.Regexp(t, "on that address and port|port bound to another of its addresses", err)
	})
}
