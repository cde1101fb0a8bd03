package qpactor_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net"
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
	"github.com/rdmaloop/rdmaloop/verbs"
)

func dialError(t *testing.T, l *loop.Loop, address string, config qpactor.Config) error {
	t.Helper()
	_, err := qpactor.Dial(testenv.Context(t), l, address, config, qpactor.Handler{
		OnOpen:  func(*qpactor.Conn) { assert.Fail(t, "a failed dial opened") },
		OnClose: func(*qpactor.Conn, error) { assert.Fail(t, "a failed dial ran OnClose") },
	})
	require.Error(t, err)
	return err
}

// silentAddress is where a dial gets no answer, and from where the device lets go in a bounded time.
func silentAddress(t *testing.T) string {
	t.Helper()
	if testenv.Device(t).Info().Transport != verbs.TransportIWARP {
		return testenv.SilentAddr(t).String()
	}
	// Kernel iWARP cannot be interrupted in a TCP connect that nobody answers, so let TCP answer and MPA stay silent.
	ln, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(testenv.Host(), 0)))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, ln.Close()) })
	return ln.Addr().String()
}

func TestAFailedDialSaysWhy(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		closedPort := testenv.ClosedAddr(t).String()
		err := dialError(t, l, closedPort, config)
		require.ErrorIs(t, err, cmevents.ErrNoListener)
		assert.ErrorContains(t, err, "dial "+closedPort)

		err = dialError(t, l, rig.Listen(t, l, config, qpactor.Handler{
			OnRequest: func(r *qpactor.Request) { assert.NoError(t, r.Reject([]byte("go away"))) },
			OnClose:   func(*qpactor.Conn, error) { assert.Fail(t, "a rejected request ran OnClose") },
		}), config)
		var rejection *cmevents.RejectError
		require.ErrorAs(t, err, &rejection)
		assert.Equal(t, "go away", string(bytes.TrimRight(rejection.PrivateData, "\x00")))

		undecided := rig.Listen(t, l, config, qpactor.Handler{OnRequest: func(*qpactor.Request) {}})
		require.ErrorIs(t, dialError(t, l, undecided, config), cmevents.ErrRejected)

		silent := silentAddress(t)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err = qpactor.Dial(ctx, l, silent, config, qpactor.Handler{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, cmevents.ErrUnreachable)

		config.HandshakeTimeout = 100 * time.Millisecond
		err = dialError(t, l, silent, config)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.ErrorIs(t, err, cmevents.ErrUnreachable)
		assert.ErrorContains(t, err, "Config.HandshakeTimeout")
	})
}

func TestCancelledDialsLeaveNothingBehind(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		replies := rig.NewRecorder()
		healthy, _ := rig.Connect(t, l, config, replies.Handler(), qpactor.Handler{OnMessage: rig.Echo})
		config.HandshakeTimeout = 3 * time.Second
		address := rig.Listen(t, l, config, qpactor.Handler{})
		// The four modes add up to 1,000 dials.
		inParallel(testenv.Scale(250, 30), func(i int) {
			wait := rand.New(rand.NewPCG(uint64(i), 0)).IntN(testenv.Scale(10_000, 400_000))
			ctx, cancel := context.WithCancel(t.Context())
			defer time.AfterFunc(time.Duration(wait)*time.Microsecond, cancel).Stop()
			if c, err := qpactor.Dial(ctx, l, address, qpactor.Config{Raw: config.Raw}, qpactor.Handler{}); err == nil {
				assert.NoError(t, c.Close())
			} else if ctx.Err() != nil {
				assert.ErrorIs(t, err, context.Canceled)
			} else {
				assert.ErrorIs(t, err, cmevents.ErrRejected, "only a server too slow for its own limit may fail a dial")
			}
		})
		require.NoError(t, healthy.Send(nil))
		testenv.Receive(t, replies.Messages)
		testenv.Eventually(t, func() bool { return l.Stats().Conns == 2 })
	})
}

func TestPrivateDataGoesBothWaysUpToItsLimit(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		limits := cmevents.PrivateDataLimits{Connect: qpactor.MaxPrivateData, Accept: qpactor.MaxPrivateData}
		same := func(want, got []byte) { assert.Equal(t, string(want), string(got)) }
		if config.Raw {
			probe, _ := rig.Connect(t, l, config, qpactor.Handler{}, qpactor.Handler{})
			limits = probe.ID().PrivateDataLimits()
			same = func(want, got []byte) {
				require.GreaterOrEqual(t, len(got), len(want))
				assert.Equal(t, string(want)+string(make([]byte, len(got)-len(want))), string(got), "only zeros may pad it")
			}
		}
		var tooLong *verbs.LimitError
		for _, size := range []cmevents.PrivateDataLimits{{}, limits} {
			request, reply, asked := testenv.Pattern(1, size.Connect), testenv.Pattern(2, size.Accept), make(chan []byte, 1)
			address := rig.Listen(t, l, qpactor.Config{Raw: config.Raw}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
				_, err := r.Accept(make([]byte, limits.Accept+1))
				assert.ErrorIs(t, err, syscall.EINVAL)
				_, err = r.Accept(reply)
				assert.NoError(t, err)
				assert.ErrorContains(t, r.Reject(nil), "already been answered")
				asked <- r.PrivateData()
			}})
			config.PrivateData = request
			same(reply, rig.Dial(t, l, address, config, qpactor.Handler{}).PrivateData())
			same(request, testenv.Receive(t, asked))

			config.PrivateData = make([]byte, limits.Connect+1)
			require.ErrorAs(t, dialError(t, l, address, config), &tooLong)
			assert.EqualValues(t, limits.Connect, tooLong.Limit)
		}
	})
}

func TestMixingManagedAndRawFailsAtConnect(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	for _, serverIsRaw := range []bool{false, true} {
		address := rig.Listen(t, l, qpactor.Config{Raw: serverIsRaw}, qpactor.Handler{})
		require.ErrorIs(t, dialError(t, l, address, qpactor.Config{Raw: !serverIsRaw}), qpactor.ErrNotManaged)
	}
}

func TestSizesBeyondTheDeviceNameTheFieldAndTheLimit(t *testing.T) {
	l, info := rig.NewLoop(t, loop.Config{}), testenv.Device(t).Info()
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{})
	for field, config := range map[string]qpactor.Config{
		"Config.InlineSize": {InlineSize: info.MaxInline + 1},
		"Config.SendDepth":  {SendDepth: info.MaxQueueDepth + 1},
		"Config.RecvDepth":  {RecvDepth: info.MaxQueueDepth + 1},
		"Config.ReadDepth":  {ReadDepth: info.MaxResponderResources + 1},
		"Config.RecvSize":   {RecvSize: -1},
	} {
		_, listenErr := qpactor.Listen(l, testenv.ListenAddr(), config, qpactor.Handler{})
		for _, err := range []error{listenErr, dialError(t, l, address, config)} {
			var limit *verbs.LimitError
			require.ErrorAs(t, err, &limit)
			assert.Equal(t, field, limit.Field)
		}
	}
	c := rig.Dial(t, l, address, qpactor.Config{InlineSize: info.MaxInline}, qpactor.Handler{})
	assert.GreaterOrEqual(t, c.QP().Limits().Inline, info.MaxInline)
}

func TestOnlyTheNewcomerIsRefusedAtALimit(t *testing.T) {
	clients := rig.NewLoop(t, loop.Config{})
	for name, test := range map[string]struct {
		loop   loop.Config
		config qpactor.Config
		remedy string
	}{
		"connections": {config: qpactor.Config{MaxConns: 3}, remedy: "Config.MaxConns"},
		"memory":      {loop.Config{MemoryLimit: 1 << 20}, qpactor.Config{SharedRecvDepth: -1, RecvSize: 8 << 10}, "MemoryLimit"},
	} {
		t.Run(name, func(t *testing.T) {
			server, replies := rig.NewLoop(t, test.loop), rig.NewRecorder()
			address := rig.Listen(t, server, test.config, qpactor.Handler{OnMessage: rig.Echo})
			var admitted []*qpactor.Conn
			for {
				c, err := qpactor.Dial(testenv.Context(t), clients, address, qpactor.Config{}, replies.Handler())
				if err != nil {
					require.ErrorIs(t, err, qpactor.ErrOverloaded)
					require.ErrorContains(t, err, test.remedy)
					break
				}
				admitted = append(admitted, c)
				require.Less(t, len(admitted), 20)
			}
			require.NotEmpty(t, admitted)
			assert.EqualValues(t, 1, server.Stats().Refused)
			for _, c := range admitted {
				require.NoError(t, c.Send(testenv.Pattern(0, 100_000)))
				require.Len(t, testenv.Receive(t, replies.Messages), 100_000)
			}
			require.NoError(t, admitted[0].Close())
			testenv.Eventually(t, func() bool { return server.Stats().Conns == len(admitted)-1 })
			rig.Dial(t, clients, address, qpactor.Config{}, qpactor.Handler{})
		})
	}
}

func TestHalfOpenConnectionsAreLimited(t *testing.T) {
	l, asked, release := rig.NewLoop(t, loop.Config{}), make(chan struct{}, 2), make(chan struct{})
	address := rig.Listen(t, l, qpactor.Config{MaxHalfOpen: 1}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		asked <- struct{}{}
		<-release
		_, err := r.Accept(nil)
		assert.NoError(t, err)
	}})
	first := make(chan error)
	go func() {
		_, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{}, qpactor.Handler{})
		first <- err
	}()
	testenv.Receive(t, asked)
	assert.ErrorContains(t, dialError(t, l, address, qpactor.Config{}), "Config.MaxHalfOpen")
	close(release)
	require.NoError(t, testenv.Receive(t, first))
}

func TestAGroupSpreadsOneListenersConnections(t *testing.T) {
	group, err := loop.NewGroup(3, loop.Config{})
	require.NoError(t, err)
	ln, err := qpactor.ListenGroup(group, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo})
	require.NoError(t, err)
	clients, replies := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	for i := range 9 {
		require.NoError(t, rig.Dial(t, clients, ln.Addr().String(), qpactor.Config{}, replies.Handler()).Send(numbered(i)))
		require.Equal(t, i, numberOf(testenv.Receive(t, replies.Messages)))
	}
	for _, l := range group.Loops() {
		assert.Equal(t, 3, l.Stats().Conns)
	}
	require.NoError(t, group.Shutdown(testenv.Context(t)))
	require.ErrorIs(t, ln.Err(), loop.ErrClosed)
	for range 9 {
		require.NoError(t, testenv.Receive(t, replies.Closed))
	}
}

func TestIPv6AndAMigratedConnectionWork(t *testing.T) {
	testenv.RequireIPv6(t)
	l, client := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	config := qpactor.Config{Raw: true}
	ln, err := qpactor.Listen(l, netip.AddrPortFrom(testenv.Host6(), 0).String(), config,
		qpactor.Handler{OnMessage: func(c *qpactor.Conn, _ qpactor.Message) { assert.NoError(t, c.Close()) }})
	require.NoError(t, err)
	c := rig.Dial(t, l, ln.Addr().String(), config, client.Handler())
	assert.Equal(t, ln.Addr(), c.RemoteAddr())
	channel, err := l.NewChannel()
	require.NoError(t, err)
	require.NoError(t, c.ID().Migrate(channel))
	require.ErrorIs(t, channel.Close(), syscall.EBUSY, "the id is now this channel's")
	require.NoError(t, c.Send(nil))
	require.NoError(t, testenv.Receive(t, client.Closed))
}

func TestTOSAndACKTimeoutReachTheQP(t *testing.T) {
	testenv.Require(t, verbs.CapManualConnect)
	client, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{TOS: 0x68, ACKTimeout: 4 * time.Second, RetryCount: 3},
		qpactor.Handler{}, qpactor.Handler{})
	for _, c := range []*qpactor.Conn{client, server} {
		attr, err := c.QP().Query()
		require.NoError(t, err)
		assert.EqualValues(t, 0x68, attr.Path.TrafficClass)
		assert.EqualValues(t, 20, attr.ACKTimeout)
		assert.EqualValues(t, 3, attr.RetryCount)
	}
}

func TestAPickedPortThatTCPHoldsIsPickedAgain(t *testing.T) {
	stack, provider := rig.Faulty(t, faulty.Config{})
	l := rig.NewLoop(t, loop.Config{Provider: provider})
	stack.FailNth(faulty.Listen, 1, syscall.EADDRINUSE)
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{})
	stack.FailNth(faulty.Connect, 1, syscall.EADDRINUSE)
	rig.Dial(t, l, address, qpactor.Config{}, qpactor.Handler{})

	_, err := qpactor.Listen(l, address, qpactor.Config{}, qpactor.Handler{})
	assert.Error(t, err, "a port that the caller chose is not replaced")
}

func TestEveryKindOfDialCanBeGivenUpWhileACallToTheCMBlocks(t *testing.T) {
	dials := map[string]func(context.Context, *testing.T, *loop.Loop, string) error{
		"Dial": func(ctx context.Context, _ *testing.T, l *loop.Loop, address string) error {
			_, err := qpactor.Dial(ctx, l, address, qpactor.Config{}, qpactor.Handler{})
			return err
		},
		"DialEndpoint": func(ctx context.Context, t *testing.T, l *loop.Loop, address string) error {
			testenv.Require(t, verbs.CapUD)
			_, err := qpactor.DialEndpoint(ctx, l, address, qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
			return err
		},
		"Resolve": func(ctx context.Context, t *testing.T, l *loop.Loop, address string) error {
			testenv.Require(t, verbs.CapUD)
			e := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
			_, _, err := e.Resolve(ctx, address, nil)
			return err
		},
	}
	for name, dial := range dials {
		t.Run(name, func(t *testing.T) {
			stack, provider := rig.Faulty(t, faulty.Config{})
			l := rig.NewLoop(t, loop.Config{Provider: provider})
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			// The call blocks until the dial has returned, or the test has waited too long for that.
			blocked, unblock := context.WithCancel(testenv.Context(t))
			defer unblock()
			stack.SetHook(func(call faulty.Call) error {
				if call == faulty.ResolveRoute {
					cancel()
					<-blocked.Done()
				}
				return nil
			})
			assert.ErrorIs(t, dial(ctx, t, l, testenv.ClosedAddr(t).String()), context.Canceled)
			assert.NoError(t, blocked.Err(), "the dial waited for the call")
		})
	}
}

// manualDeadline is a context whose deadline passes when a channel is closed.
type manualDeadline struct {
	context.Context
	passed chan struct{}
}

func (d manualDeadline) Done() <-chan struct{} { return d.passed }

func (d manualDeadline) Err() error {
	select {
	case <-d.passed:
		return context.DeadlineExceeded
	default:
		return nil
	}
}

func TestADialThatIsSlowAfterTheAnswerDoesNotBlameThePeerOrHoldUpResolve(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	stack, provider := rig.Faulty(t, faulty.Config{})
	l := rig.NewLoop(t, loop.Config{Provider: provider})
	address := rig.ListenEndpoints(t, rig.NewLoop(t, loop.Config{}), qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
	e := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{})

	// Each dial runs out of time while it makes its QP, and that call keeps its place on the lane.
	blocked, unblock := context.WithCancel(testenv.Context(t))
	defer unblock()
	deadlines := make(chan chan struct{}, 1)
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.NewQP {
			close(<-deadlines)
			<-blocked.Done()
		}
		return nil
	})
	const laneWidth = 8
	for range laneWidth {
		ctx := manualDeadline{Context: context.Background(), passed: make(chan struct{})}
		deadlines <- ctx.passed
		_, err := qpactor.DialEndpoint(ctx, l, address, qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.NotErrorIs(t, err, cmevents.ErrUnreachable)
	}
	_, _, err := e.Resolve(testenv.Context(t), address, nil)
	assert.NoError(t, err)
	assert.NoError(t, blocked.Err(), "Resolve waited for the lane")
}
