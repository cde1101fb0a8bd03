package promises

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	mebibyte = 1 << 20
	// marker is the immediate data of every WRITE that has any.
	marker = 0xC0FFEE
)

// limit is each timeout under test. A loaded machine answers a ping within it, behind all that a socket holds.
func limit() time.Duration { return time.Duration(testenv.Scale(1500, 4000)) * time.Millisecond }

// linkRate is the bytes a second that a relay passes.
func linkRate() int { return testenv.Scale(16, 6) * mebibyte }

// regionSize is what a relay passes in one and a half limits.
func regionSize() int { return int(1.5 * limit().Seconds() * float64(linkRate())) }

// passiveEnd is a server that exposes one region to all, and tells of each WRITE with immediate data in a message.
type passiveEnd struct {
	address string
	closed  func() string
}

func passiveHandler(remote qpactor.Remote, onClose func(*qpactor.Conn, error)) qpactor.Handler {
	descriptor, _ := remote.MarshalBinary()
	return qpactor.Handler{
		OnRequest: func(r *qpactor.Request) { _, _ = r.Accept(descriptor) },
		OnWriteImmediate: func(c *qpactor.Conn, w qpactor.WriteNotice) {
			_ = c.Send(fmt.Append(nil, w.Immediate, w.Length))
		},
		OnClose: onClose,
	}
}

func startPassive(t *testing.T, config qpactor.Config) passiveEnd {
	l, ends := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	region := rig.Expose(t, rig.MemoryOn(t, l), regionSize(), qpactor.AllowRead|qpactor.AllowWrite)
	address := rig.Listen(t, l, config, passiveHandler(region.Remote(), ends.Handler().OnClose))
	return passiveEnd{address, func() string { return fmt.Sprint(testenv.Receive(t, ends.Closed, "the passive end's OnClose")) }}
}

// activeEnd is a connection to a passive end over a slow link.
type activeEnd struct {
	*qpactor.Conn
	*rig.Recorder
	remote qpactor.Remote
	buffer qpactor.Buffer
	// relay is nil on RoCE, where rounds is how often the region has to cross the link to outlast the limit.
	relay  *testenv.Relay
	rounds int
}

func dialSlowly(t *testing.T, address string, config qpactor.Config, onMessage func(*activeEnd)) *activeEnd {
	a := &activeEnd{Recorder: rig.NewRecorder(), rounds: 1}
	if testenv.CanRelay(t) {
		a.relay = testenv.NewRelay(t, address)
		a.relay.Throttle(linkRate())
		address = a.relay.Addr
	}
	l, handler := rig.NewLoop(t, loop.Config{}), a.Handler()
	var err error
	a.buffer, err = rig.MemoryOn(t, l).NewReadBuffer(regionSize())
	require.NoError(t, err)
	t.Cleanup(func() { a.buffer.Release() })
	if onMessage != nil {
		handler.OnMessage = func(*qpactor.Conn, qpactor.Message) { onMessage(a) }
	}
	a.Conn = rig.Dial(t, l, address, config, handler)
	require.NoError(t, a.remote.UnmarshalBinary(a.PrivateData()[:qpactor.RemoteSize]))
	if a.relay == nil {
		const sample = 4 * mebibyte
		start := time.Now()
		require.NoError(t, a.Write(testenv.Context(t), a.remote, 0, a.buffer.Slice(0, sample)))
		a.rounds += int(2 * limit() / (time.Since(start) * time.Duration(regionSize()/sample)))
	}
	return a
}

type transfer struct {
	needs verbs.Capabilities
	start func(a *activeEnd, part qpactor.Buffer, offset uint64, done func(error)) error
}

var transfers = map[string]transfer{
	"WRITE": {start: func(a *activeEnd, part qpactor.Buffer, offset uint64, done func(error)) error {
		return a.WriteFunc(a.remote, offset, part, done)
	}},
	"READ": {start: func(a *activeEnd, part qpactor.Buffer, offset uint64, done func(error)) error {
		return a.ReadFunc(part, a.remote, offset, done)
	}},
	"WRITE with immediate data": {verbs.CapWriteImmediate, func(a *activeEnd, part qpactor.Buffer, offset uint64, done func(error)) error {
		return a.WriteImmediateFunc(a.remote, offset, part, marker, done)
	}},
}

// occupy queues operations of size bytes that keep the link busy for longer than the limit, and returns their results.
func (a *activeEnd) occupy(how transfer, size int) (results chan error, count int) {
	count = a.rounds * (regionSize() / size)
	results = make(chan error, count)
	for i := range count {
		offset := i % (regionSize() / size) * size
		if err := how.start(a, a.buffer.Slice(offset, offset+size), uint64(offset), func(err error) { results <- err }); err != nil {
			results <- err
		}
	}
	return results, count
}

func requireSucceed(t *testing.T, results chan error, count int) {
	t.Helper()
	for range count {
		require.NoError(t, testenv.Receive(t, results))
	}
}

func TestALongTransferIsNeitherADeadPeerNorIdleness(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"WRITE", "READ", "WRITE with immediate data"} {
		how := transfers[name]
		for shape, size := range map[string]int{"one long": regionSize(), "many": 2 * mebibyte} {
			if shape == "many" && (testenv.InGuest() || how.needs != 0) {
				continue
			}
			t.Run(shape+" "+name, func(t *testing.T) {
				t.Parallel()
				testenv.Require(t, how.needs)
				passive := startPassive(t, qpactor.Config{PeerTimeout: limit()})
				a := dialSlowly(t, passive.address, qpactor.Config{PeerTimeout: limit(), IdleTimeout: limit()}, nil)
				results, count := a.occupy(how, size)
				requireSucceed(t, results, count)
				if how.needs != 0 {
					for range count {
						assert.Equal(t, fmt.Sprint(marker, size), string(testenv.Receive(t, a.Messages)), "the immediate data and the length")
					}
				}
				require.NoError(t, a.Close())
				assert.NoError(t, testenv.Receive(t, a.Closed))
				assert.Equal(t, "<nil>", passive.closed())
				assert.Empty(t, a.Messages, "one notice for each WRITE")
			})
		}
	}
}

func TestALongTransferIsProgressForAClose(t *testing.T) {
	t.Parallel()
	eachProtocol(t, func(t *testing.T, config qpactor.Config) {
		t.Parallel()
		passive := startPassive(t, config)
		config.CloseTimeout = limit()
		a := dialSlowly(t, passive.address, config, nil)
		results, count := a.occupy(transfers["WRITE"], regionSize())
		require.NoError(t, a.Close())
		requireSucceed(t, results, count)
		assert.NoError(t, testenv.Receive(t, a.Closed))
		assert.Equal(t, "<nil>", passive.closed())
	})
}

func TestRepliesThatWaitBehindALongTransferAreNotStalled(t *testing.T) {
	t.Parallel()
	l, replies, opened := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), make(chan *qpactor.Conn, 1)
	handler := passiveHandler(rig.Expose(t, rig.MemoryOn(t, l), regionSize(), qpactor.AllowWrite).Remote(), nil)
	handler.OnMessage, handler.OnOpen = replies.Handler().OnMessage, func(c *qpactor.Conn) { opened <- c }
	const highWater, count = 4096, 12
	ready := make(chan struct{})
	a := dialSlowly(t, rig.Listen(t, l, qpactor.Config{}, handler), qpactor.Config{StallTimeout: limit(), HighWater: highWater, SendDepth: 4}, func(a *activeEnd) {
		<-ready
		a.occupy(transfers["WRITE"], regionSize())
		for range count {
			assert.NoError(t, a.Send(make([]byte, highWater/4)))
		}
	})
	close(ready)
	require.NoError(t, testenv.Receive(t, opened).Send([]byte("request")))
	testenv.Eventually(t, func() bool { return len(replies.Messages) == count || len(a.Closed) > 0 })
	if len(a.Closed) > 0 {
		require.NoError(t, <-a.Closed)
	}
	assert.Len(t, replies.Messages, count)
}

func TestADeadPeerIsFoundInTimeDuringATransfer(t *testing.T) {
	t.Parallel()
	if !testenv.CanRelay(t) {
		t.Skip("only a relay can fall silent within one machine")
	}
	for _, name := range testenv.Forms("READ", "WRITE") {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config := qpactor.Config{PeerTimeout: limit()}
			passive := startPassive(t, config)
			a := dialSlowly(t, passive.address, config, nil)
			results, _ := a.occupy(transfers[name], regionSize())
			time.Sleep(limit() / 4)
			a.relay.Silence()
			since := time.Now()
			require.ErrorIs(t, testenv.Receive(t, a.Closed), qpactor.ErrPeerDead)
			assert.Contains(t, passive.closed(), qpactor.ErrPeerDead.Error())
			// The margin allows for a loaded machine, and is far below every default.
			assert.Less(t, time.Since(since), limit()+5*time.Second)
			// On kernel iWARP a WRITE has succeeded once it has left.
			err := testenv.Receive(t, results)
			if name == "READ" {
				assert.ErrorIs(t, err, qpactor.ErrPeerDead)
			}
		})
	}
}

func TestPingsAndAPeersTransferDoNotPutOffTheIdleLimit(t *testing.T) {
	t.Parallel()
	passive := startPassive(t, qpactor.Config{PeerTimeout: limit(), IdleTimeout: limit()})
	a := dialSlowly(t, passive.address, qpactor.Config{PeerTimeout: limit()}, nil)
	// Only the passive end's close ends this.
	for ctx := testenv.Context(t); a.Write(ctx, a.remote, 0, a.buffer.Slice(0, 2*mebibyte)) == nil; {
	}
	assert.Contains(t, passive.closed(), "Config.IdleTimeout")
	assert.NoError(t, testenv.Receive(t, a.Closed))
}

func TestLongTransfersKeepTheirBytesAndTheirOrder(t *testing.T) {
	eachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		// The odd size and offset leave a short last piece, however a transfer is cut up.
		size, offset, ctx := testenv.Scale(9, 3)*mebibyte+12345, 777, testenv.Context(t)
		want, landed := testenv.Pattern(1, size), make(chan bool, 1)
		region := rig.Expose(t, rig.MemoryOn(t, l), offset+size+1, qpactor.AllowRead|qpactor.AllowWrite)
		c, _ := rig.Connect(t, l, config, qpactor.Handler{}, qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) {
			landed <- bytes.Equal(want, region.Bytes()[offset:][:size])
		}})
		b, written := rig.ReadBuffer(t, c, size), make(chan error, 2)
		copy(b.Bytes(), want)
		require.NoError(t, c.WriteFunc(region.Remote(), uint64(offset), b, func(err error) { written <- err }))
		require.NoError(t, c.Send([]byte("after the WRITE")))
		assert.True(t, testenv.Receive(t, landed), "a message overtook the bytes of an earlier WRITE")
		require.NoError(t, testenv.Receive(t, written))
		assert.Equal(t, []byte{0, 0}, []byte{region.Bytes()[offset-1], region.Bytes()[offset+size]})

		clear(b.Bytes())
		require.NoError(t, c.Read(ctx, b, region.Remote(), uint64(offset)))
		assert.True(t, bytes.Equal(want, b.Bytes()), "the bytes of a READ")
		assert.Empty(t, written, "one result for each operation")
	})
}
