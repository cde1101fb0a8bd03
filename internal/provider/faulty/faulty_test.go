package faulty_test

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// These tests show that each fault really happens. What the library makes of it is for tests/model.

func TestMain(m *testing.M) { testenv.Main(m) }

// converse makes round trips on a raw connection, one at a time, and returns the client's completions.
func converse(t *testing.T, config faulty.Config, trips int) (seen []verbs.Completion) {
	t.Helper()
	client, _ := faultyLoop(t, config)
	server, _ := faultyLoop(t, faulty.Config{})
	raw := qpactor.Config{Raw: true}
	ln, err := qpactor.Listen(server, testenv.ListenAddr(), raw, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) { assert.NoError(t, c.Send(m.Data)) },
	})
	require.NoError(t, err)
	next := func(c *qpactor.Conn) {
		trips--
		if trips < 0 {
			assert.NoError(t, c.Close())
		} else {
			assert.NoError(t, c.Send([]byte("ping")))
		}
	}
	closed := make(chan struct{})
	_, err = qpactor.Dial(testenv.Context(t), client, ln.Addr().String(), raw, qpactor.Handler{
		OnOpen:       next,
		OnMessage:    func(c *qpactor.Conn, _ qpactor.Message) { next(c) },
		OnCompletion: func(_ *qpactor.Conn, wc verbs.Completion) { seen = append(seen, wc) },
		OnClose:      func(*qpactor.Conn, error) { close(closed) },
	})
	require.NoError(t, err)
	select {
	case <-closed:
	case <-testenv.Context(t).Done():
		require.FailNow(t, "the connection did not end")
	}
	return seen
}

func flushed(wc verbs.Completion) bool { return wc.Status == verbs.StatusFlushed }

func TestRepliesOvertakeSendsAndEachQueueKeepsItsOrder(t *testing.T) {
	const trips = 200
	var sends []uint64
	var replies, overtaken int
	for _, wc := range slices.DeleteFunc(converse(t, faulty.Config{Seed: 1, MaxDelay: 2 * time.Millisecond}, trips), flushed) {
		if wc.Opcode == verbs.CompletedSend {
			sends = append(sends, wc.ID)
			continue
		}
		replies++
		if replies > len(sends) {
			overtaken++
		}
	}
	assert.Positive(t, overtaken)
	assert.Equal(t, trips, replies)
	assert.Len(t, sends, trips)
	assert.IsIncreasing(t, sends)
}

func TestFlushesAreSpoiledOrWithheld(t *testing.T) {
	opcodes := map[verbs.CompletionOpcode]bool{}
	for _, wc := range converse(t, faulty.Config{Seed: 1, Garbage: true}, 1) {
		if flushed(wc) {
			opcodes[wc.Opcode] = true
		}
	}
	assert.Greater(t, len(opcodes), 1)
	assert.False(t, slices.ContainsFunc(converse(t, faulty.Config{WithholdFlushes: true}, 1), flushed))
}

func TestEventsOfDifferentIDsAreReordered(t *testing.T) {
	l, _ := faultyLoop(t, faulty.Config{Seed: 1, MaxDelay: 5 * time.Millisecond})
	channel, err := cmevents.NewChannel(l.Provider())
	require.NoError(t, err)
	defer channel.Close()
	var asked, answered []*cmevents.ID
	destination := testenv.ClosedAddr(t)
	for range 30 {
		id, err := channel.NewID(cmevents.SpaceTCP)
		require.NoError(t, err)
		defer id.Close()
		require.NoError(t, id.ResolveAddr(netip.AddrPort{}, destination, 0))
		asked = append(asked, id)
	}
	for range asked {
		event, err := channel.Wait(testenv.Context(t))
		require.NoError(t, err)
		require.True(t, slices.Contains(asked, event.ID))
		answered = append(answered, event.ID)
	}
	assert.False(t, slices.Equal(asked, answered))
}

func TestLesserDeviceRefusesWhatItLacks(t *testing.T) {
	p := faulty.Wrap(testenv.Provider(t), faulty.Config{Without: provider.CapSRQ, NoInline: true, MaxSGE: 1, MaxQP: 1})
	devices, err := p.Devices()
	require.NoError(t, err)
	pd, err := devices[0].NewPD()
	require.NoError(t, err)
	defer pd.Close()
	cq, err := devices[0].NewCQ(16, nil)
	require.NoError(t, err)
	defer cq.Close()
	newQP := func(sges, inline int) (provider.QP, error) {
		return pd.NewQP(provider.QPConfig{Type: provider.RC, SendCQ: cq, RecvCQ: cq,
			Limits: provider.QPLimits{SendDepth: 1, RecvDepth: 1, SendSGE: sges, RecvSGE: 1, Inline: inline}})
	}

	_, err = pd.NewSRQ(4, 1)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = newQP(2, 0)
	assert.ErrorIs(t, err, syscall.EINVAL)
	_, err = newQP(1, 8)
	assert.ErrorIs(t, err, syscall.EINVAL)
	qp, err := newQP(1, 0)
	require.NoError(t, err)
	defer qp.Close()
	_, err = newQP(1, 0)
	assert.ErrorIs(t, err, syscall.ENOMEM)
	assert.Equal(t, map[string]int{"PD": 1, "CQ": 1, "QP": 1}, p.Open())

	batch := provider.Batch{
		Lists:  []provider.List{{QP: qp, Count: 1}},
		Sends:  []provider.SendWR{{Opcode: provider.OpSend, Flags: provider.SendInline, Count: 1}},
		Inline: []byte{0},
	}
	devices[0].Post(&batch)
	assert.ErrorIs(t, batch.Lists[0].Err, syscall.EINVAL)
}

func TestOnlyTheNthCallFails(t *testing.T) {
	p := faulty.Wrap(testenv.Provider(t), faulty.Config{})
	failed := p.FailNth(faulty.ListDevices, 2, syscall.EIO)
	for n, want := range []error{nil, syscall.EIO, nil} {
		_, err := p.Devices()
		assert.Equal(t, want, err)
		assert.Equal(t, n > 0, failed())
	}
}

func TestARestoredDeviceIsANewOne(t *testing.T) {
	p := faulty.Wrap(testenv.Provider(t), faulty.Config{})
	before, err := p.Devices()
	require.NoError(t, err)
	p.RemoveDevices()
	meanwhile, err := p.Devices()
	require.NoError(t, err)
	assert.Empty(t, meanwhile)

	p.RestoreDevices()
	after, err := p.Devices()
	require.NoError(t, err)
	_, err = after[0].Port(1)
	assert.NoError(t, err)
	_, err = before[0].Port(1)
	assert.ErrorIs(t, err, syscall.EIO)
}

func faultyLoop(t *testing.T, config faulty.Config) (*loop.Loop, *faulty.Provider) {
	p, name := rig.Faulty(t, config)
	return rig.NewTidyLoop(t, loop.Config{Provider: name}), p
}
