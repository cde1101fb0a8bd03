package rdmanet_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
	"github.com/rdmaloop/rdmaloop/rdmatest"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func onIWARP(t *testing.T) bool { return testenv.Device(t).Info().Transport == verbs.TransportIWARP }

func onKernelIWARP(t *testing.T) bool { return testenv.InGuest() && onIWARP(t) }

func listenTCP(t *testing.T) (net.Listener, uint16) {
	ln, err := net.Listen("tcp", testenv.ListenAddr())
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln, portOf(ln)
}

func portOf(ln net.Listener) uint16 { return netip.MustParseAddrPort(ln.Addr().String()).Port() }

// listenMixed returns a listener that takes both, and its address for TCP.
func listenMixed(t *testing.T, config rdmanet.ListenConfig) (ln net.Listener, tcpAddress string) {
	if onKernelIWARP(t) {
		config.Fallback.Port = 7480
	}
	ln = listen(t, config)
	if config.Fallback.Port != 0 {
		return ln, netip.AddrPortFrom(testenv.Host(), config.Fallback.Port).String()
	}
	return ln, ln.Addr().String()
}

func closing(t *testing.T, open func() (net.Conn, error)) net.Conn {
	t.Helper()
	c, err := open()
	require.NoError(t, err)
	require.NoError(t, c.SetDeadline(time.Now().Add(testenv.Timeout())))
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func dialTCP(t *testing.T, address string) net.Conn {
	return closing(t, func() (net.Conn, error) { return net.Dial("tcp", address) })
}

func dialEither(t *testing.T, fallback *rdmanet.Fallback, address string) net.Conn {
	t.Helper()
	return closing(t, func() (net.Conn, error) {
		return (&rdmanet.Dialer{Fallback: fallback}).DialContext(testenv.Context(t), "tcp", address)
	})
}

func TestOneListenerServesRDMAAndPlainTCP(t *testing.T) {
	testenv.CheckLeaks(t)
	fallback := &rdmanet.Fallback{Silence: time.Hour}
	ln, tcpAddress := listenMixed(t, rdmanet.ListenConfig{Fallback: fallback})
	dialTCP(t, tcpAddress) // A silent client holds up nobody.
	if testenv.InGuest() {
		closing(t, ln.Accept)
	}
	before := fallback.Stats()

	stream := dialEither(t, &rdmanet.Fallback{Port: fallback.Port, Delay: time.Hour}, ln.Addr().String())
	served := accept(t, ln)
	assert.True(t, rdmanet.IsRDMA(stream))
	assert.True(t, rdmanet.IsRDMA(tls.Server(served, nil)))
	assert.Equal(t, stream.LocalAddr(), served.RemoteAddr())
	must(stream.Write([]byte("x")))
	assert.NoError(t, readByte(served))

	// These begin as an iWARP request does, or are shorter than its key.
	for _, pieces := range [][]string{{"GET / HTTP/1.1\r\n\r\n"}, {"M", "KCOL"}, {"MPA ID Req Fram", "!"}, {"?"}} {
		client, want := dialTCP(t, tcpAddress), ""
		for _, piece := range pieces {
			must(io.WriteString(client, piece))
			want += piece
		}
		server := closing(t, ln.Accept)
		assert.IsType(t, &net.TCPConn{}, server)
		assert.False(t, rdmanet.IsRDMA(server))
		require.NoError(t, client.Close())
		assert.Equal(t, want, string(must(io.ReadAll(server))))
	}
	assert.Equal(t, rdmanet.FallbackStats{RDMA: 1, TCP: before.TCP + 4}, fallback.Stats())

	require.NoError(t, ln.Close())
	_, err := ln.Accept()
	assert.ErrorIs(t, err, net.ErrClosed)
	assert.ErrorIs(t, ln.Close(), net.ErrClosed)
	_, err = net.Dial("tcp", tcpAddress)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestASilentClientIsTCPSoAServerMaySpeakFirst(t *testing.T) {
	ln, tcpAddress := listenMixed(t, rdmanet.ListenConfig{Fallback: &rdmanet.Fallback{Silence: 10 * time.Millisecond}})
	client, server := dialTCP(t, tcpAddress), closing(t, ln.Accept)
	must(io.WriteString(server, "220 ready\n"))
	assert.Equal(t, "220 ready\n", must(bufio.NewReader(client).ReadString('\n')))
	must(io.WriteString(client, "x"))
	assert.NoError(t, readByte(server))
}

func TestKernelIWARPSaysThatTCPNeedsASecondPort(t *testing.T) {
	if !onKernelIWARP(t) {
		t.Skip("the device leaves TCP's port free, or shares it")
	}
	for _, address := range []string{testenv.ListenAddr(), ":0"} {
		_, err := (&rdmanet.ListenConfig{Fallback: &rdmanet.Fallback{}}).Listen(t.Context(), "tcp", address)
		assert.ErrorContains(t, err, "set Fallback.Port")
	}
}

func TestAMixedListenerServesLocalhost(t *testing.T) {
	for _, address := range []string{":0", "127.0.0.1:0"} {
		fallback := &rdmanet.Fallback{}
		if onKernelIWARP(t) {
			fallback.Port = 7481
		}
		ln := must((&rdmanet.ListenConfig{Fallback: fallback}).Listen(t.Context(), "tcp", address))
		client := dialEither(t, fallback, fmt.Sprint("127.0.0.1:", portOf(ln)))
		must(io.WriteString(client, "x"))
		assert.Equal(t, byte('x'), must(bufio.NewReader(closing(t, ln.Accept)).ReadByte()))
		assert.NoError(t, ln.Close())
	}
}

func TestAMixedListenerOutlivesItsDevice(t *testing.T) {
	fabric := must(rdmatest.New(rdmatest.Config{}))
	t.Cleanup(func() { assert.NoError(t, fabric.Close()) })
	spare, port := listenTCP(t)
	require.NoError(t, spare.Close())
	ln, tcpAddress := listenMixed(t, rdmanet.ListenConfig{Loop: fabric.Loop(), Fallback: &rdmanet.Fallback{Port: port}})
	events := fabric.Loop().Stats().CMEvents
	fabric.RemoveDevice()
	testenv.Eventually(t, func() bool { return fabric.Loop().Stats().CMEvents > events })
	for range 8 {
		dialTCP(t, tcpAddress)
		closing(t, ln.Accept)
	}
}

func TestADialTakesTCPWhenRDMAIsSlowAndRemembersThat(t *testing.T) {
	_, port := listenTCP(t)
	address := listen(t, rdmanet.ListenConfig{}).Addr().String()
	stack, name := rig.Faulty(t, faulty.Config{})
	l, release := rig.NewLoop(t, loop.Config{Provider: name}), make(chan struct{})
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.ResolveRoute {
			<-release
		}
		return nil
	})
	overRDMA := func(fallback *rdmanet.Fallback) bool {
		dialer := rdmanet.Dialer{Loop: l, Fallback: fallback}
		return rdmanet.IsRDMA(closing(t, func() (net.Conn, error) { return dialer.Dial("tcp", address) }))
	}

	remembering := &rdmanet.Fallback{Port: port, Delay: 10 * time.Millisecond}
	forgetting := &rdmanet.Fallback{Port: port, Delay: 10 * time.Millisecond, Remember: -1}
	assert.False(t, overRDMA(remembering))
	assert.False(t, overRDMA(forgetting))

	close(release)
	remembering.Delay, forgetting.Delay = time.Hour, time.Hour
	assert.False(t, overRDMA(remembering))
	assert.True(t, overRDMA(forgetting))
	assert.Equal(t, rdmanet.FallbackStats{RDMA: 1, TCP: 1}, forgetting.Stats())
}

func TestADialTriesRDMAAgainOnceRememberedTCPFails(t *testing.T) {
	tcp, port := listenTCP(t)
	fallback := &rdmanet.Fallback{Port: port, Delay: time.Hour}
	ln := listen(t, rdmanet.ListenConfig{})
	address := ln.Addr().String()
	require.NoError(t, ln.Close())
	assert.False(t, rdmanet.IsRDMA(dialEither(t, fallback, address)), "a closed port must end the delay")

	require.NoError(t, tcp.Close())
	_, err := (&rdmanet.Dialer{Fallback: fallback}).Dial("tcp", address)
	assert.ErrorIs(t, err, cmevents.ErrNoListener)
	assert.ErrorContains(t, err, "dial tcp")

	ln = must(rdmanet.Listen("tcp", address))
	defer ln.Close()
	assert.True(t, rdmanet.IsRDMA(dialEither(t, fallback, address)))
}

func TestADialReachesAnHTTPServerWithoutRDMA(t *testing.T) {
	testenv.CheckLeaks(t)
	ln, _ := listenTCP(t)
	server := &http.Server{Handler: http.NotFoundHandler()}
	served := inBackground(func() error { return server.Serve(ln) })
	// The timeout is below an iWARP handshake's, so the server must have been made to answer.
	dialer := &rdmanet.Dialer{Loop: rig.NewLoop(t, loop.Config{}), Fallback: &rdmanet.Fallback{}}
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}, Timeout: 9 * time.Second}
	for range 2 {
		assert.NoError(t, get(client, ln.Addr().String()))
	}
	assert.Equal(t, rdmanet.FallbackStats{TCP: 2}, dialer.Fallback.Stats())
	if onIWARP(t) {
		assert.Zero(t, dialer.Loop.Stats().FailedDials, "an iWARP dial must never meet another protocol")
	}
	assert.NoError(t, server.Close())
	assert.ErrorIs(t, served(), http.ErrServerClosed)
}

func TestASlowListenerThatSpeaksOnlyRDMAIsNeverDialledOverTCP(t *testing.T) {
	address := rig.Listen(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		time.Sleep(100 * time.Millisecond)
		must(r.Accept(nil))
	}})
	assert.True(t, rdmanet.IsRDMA(dialEither(t, &rdmanet.Fallback{Delay: time.Microsecond}, address)))
}

func TestTCPIsNoWayRoundARejection(t *testing.T) {
	_, port := listenTCP(t)
	address := rig.Listen(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{OnRequest: func(*qpactor.Request) {}})
	for _, port := range []uint16{0, port} {
		_, err := (&rdmanet.Dialer{Fallback: &rdmanet.Fallback{Port: port, Delay: time.Hour}}).Dial("tcp", address)
		assert.ErrorIs(t, err, cmevents.ErrRejected)
	}
}

func TestAFallbackDialEndsWithItsContext(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	dialer := rdmanet.Dialer{Fallback: &rdmanet.Fallback{Port: 1, Delay: time.Hour}}
	_, err := dialer.DialContext(ctx, "tcp", testenv.SilentAddr(t).String())
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.True(t, os.IsTimeout(err))
}

// withoutDevice returns a loop that took the embedded provider for want of a device.
func withoutDevice(t *testing.T) *loop.Loop {
	t.Setenv("RDMALOOP_PROVIDER", "auto")
	l := rig.NewLoop(t, loop.Config{})
	if !l.Provider().Fallback() {
		t.Skip("this host has a device")
	}
	return l
}

func TestAHostWithoutADeviceGoesStraightToTCP(t *testing.T) {
	l := withoutDevice(t)
	ln, _ := listenTCP(t)
	dialer := rdmanet.Dialer{Loop: l, Fallback: &rdmanet.Fallback{Delay: time.Hour}}
	assert.False(t, rdmanet.IsRDMA(closing(t, func() (net.Conn, error) { return dialer.Dial("tcp", ln.Addr().String()) })))
	assert.Zero(t, l.Stats().FailedDials)
}

func TestWithoutFallbackAFailedDialSuspectsUnlikeHosts(t *testing.T) {
	_, err := (&rdmanet.Dialer{Config: qpactor.Config{HandshakeTimeout: 50 * time.Millisecond}}).Dial("tcp", testenv.SilentAddr(t).String())
	assert.ErrorContains(t, err, "if the server has no RDMA device, set Fallback")

	closed := testenv.ClosedAddr(t).String()
	_, err = (&rdmanet.Dialer{Loop: withoutDevice(t)}).Dial("tcp", closed)
	assert.ErrorContains(t, err, "this host has no RDMA device")
}
