package promises

import (
	"bytes"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// sizesUpTo has a size on each side of every threshold at which a message is kept in another way.
func sizesUpTo(largest int) (sizes []int) {
	for _, size := range []int{0, 16, 512, 513, 1000, 4096, 8000, 20_000, 300_000} {
		if size <= largest {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

// reuseFreeBuffers overwrites buffers of a size that have just been given back, as another connection would.
func reuseFreeBuffers(memory qpactor.Memory, size int) {
	other := bytes.Repeat([]byte{0xEE}, size)
	var taken []qpactor.Buffer
	for range 3 {
		taken = append(taken, qpactor.Message{Data: other}.Retain())
		if b, err := memory.NewBuffer(size); err == nil {
			copy(b.Bytes(), other)
			taken = append(taken, b)
		}
	}
	for _, b := range taken {
		b.Release()
	}
}

func TestLentBytesOutlastTheReleaseOfWhatWasRetained(t *testing.T) {
	eachKind(t, func(t *testing.T, l *loop.Loop, k kind) {
		memory, done := rig.MemoryOn(t, l), make(chan struct{}, 1)
		s := k.open(t, l, callbacks{onClose: func(error) {}, onData: func(m lent) {
			want := testenv.Pattern(1, len(m.data))
			for i := range 4 {
				b := m.retain()
				assert.True(t, bytes.Equal(want, b.Bytes()), "Retain %d of %d bytes", i, len(want))
				assert.True(t, b.Release())
				reuseFreeBuffers(memory, len(want))
				assert.True(t, bytes.Equal(want, m.data), "the %d lent bytes after Release %d", len(want), i)
			}
			done <- struct{}{}
		}})
		for _, size := range sizesUpTo(s.largest) {
			require.NoError(t, s.feed(testenv.Pattern(1, size)))
			testenv.Receive(t, done)
		}
	})
}

func TestLentBytesOutlastLaterArrivals(t *testing.T) {
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			l, done, kept := rig.NewLoop(t, loop.Config{}), make(chan bool, 1), make(chan qpactor.Buffer, 1)
			neighbour := k.open(t, l, callbacks{onClose: func(error) {}, onData: func(m lent) { kept <- m.retain() }})
			s := k.open(t, l, callbacks{onClose: func(error) {}, onData: func(m lent) {
				want := bytes.Clone(m.data)
				m.retain().Release()
				// Each Retain of the neighbour's has a free buffer posted, until all have been filled in turn.
				for i := 0; i < testenv.Scale(300, 80) && neighbour.feed(testenv.Pattern(2, len(want))) == nil; i++ {
					select {
					case b := <-kept:
						b.Release()
					case <-t.Context().Done():
						return
					}
				}
				done <- bytes.Equal(want, m.data)
			}})
			require.NoError(t, s.feed(testenv.Pattern(1, 1000)))
			assert.True(t, testenv.Receive(t, done), "the lent bytes were overwritten")
		})
	}
}

func TestEachRetainIsReleasedByItself(t *testing.T) {
	eachKind(t, func(t *testing.T, l *loop.Loop, k kind) {
		kept := make(chan []qpactor.Buffer, 1)
		s := k.open(t, l, callbacks{onClose: func(error) {}, onData: func(m lent) {
			kept <- []qpactor.Buffer{m.retain(), m.retain(), m.retain()}
		}})
		for _, size := range sizesUpTo(s.largest) {
			want := testenv.Pattern(size, size)
			require.NoError(t, s.feed(want))
			for i, b := range testenv.Receive(t, kept) {
				require.NoError(t, s.feed(make([]byte, size)))
				for _, later := range testenv.Receive(t, kept) {
					later.Release()
				}
				reuseFreeBuffers(s.Memory(), size)
				assert.True(t, bytes.Equal(want, b.Bytes()), "Retain %d of %d bytes", i, size)
				assert.True(t, b.Release())
				assert.False(t, b.Release())
			}
		}
	})
}

func TestOneMessageIsRetainedForEachOfManySubscribers(t *testing.T) {
	eachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		subscribers := testenv.Scale(16, 4)
		size, clients := 20_000, rig.NewLoop(t, loop.Config{})
		if config.Raw {
			size = 4000
		}
		published, other := testenv.Pattern(1, size), testenv.Pattern(2, size)

		opened, delivered := make(chan *qpactor.Conn, subscribers), make(chan bool, subscribers)
		address := rig.Listen(t, l, config, qpactor.Handler{OnOpen: func(c *qpactor.Conn) { opened <- c }})
		var subscriptions []*qpactor.Conn
		for range subscribers {
			rig.Dial(t, clients, address, config, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
				delivered <- bytes.Equal(published, m.Data)
			}})
			subscriptions = append(subscriptions, testenv.Receive(t, opened))
		}
		var spoiled atomic.Int64
		publisher := rig.Dial(t, clients, rig.Listen(t, l, config, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			for i, c := range subscriptions {
				assert.NoError(t, c.SendBuffer(m.Retain()))
				// A handler that may wait lets the first send finish, and its buffer go free.
				if i == 0 && c.Flush(t.Context()) == nil {
					reuseFreeBuffers(c.Memory(), size)
				}
			}
			if !bytes.Equal(published, m.Data) {
				spoiled.Add(1)
			}
		}}), config, qpactor.Handler{})

		stop := keepEchoing(t, l, clients, config, other)
		defer stop()
		for range testenv.Scale(100, 5) {
			require.NoError(t, publisher.Send(published))
			for range subscribers {
				if !testenv.Receive(t, delivered) {
					spoiled.Add(1)
				}
			}
		}
		assert.Zero(t, spoiled.Load(), "messages with bytes that were not published")
	})
}

// keepEchoing has data go back and forth between two loops.
func keepEchoing(t *testing.T, server, client *loop.Loop, config qpactor.Config, data []byte) (stop func()) {
	c := rig.Dial(t, client, rig.Listen(t, server, config, qpactor.Handler{OnMessage: rig.Echo}), config,
		qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			assert.True(t, bytes.Equal(data, m.Data), "an echo has other bytes")
			rig.Echo(c, m)
		}})
	for range 4 {
		require.NoError(t, c.Send(data))
	}
	return func() { c.Abort(nil) }
}
