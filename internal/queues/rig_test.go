package queues

import (
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// bench is a host and a device that do nothing by themselves. The test plays both the reactor and the NIC.
type bench struct {
	Host
	posted chan func()

	d *Device
	// sends and receives are the requests that the device has, oldest first.
	sends    []provider.SendWR
	receives []uint64
	// ackTimeout is that of the QPs made from now on.
	ackTimeout uint8
}

func newBench() *bench {
	b := &bench{posted: make(chan func(), 1<<10)}
	s := NewSet(b, lane.NewSet(), zap.NewNop(), bufpool.Unlimited)
	b.d = &Device{set: s, batchNumber: 1, raw: nic{bench: b}, Traits: Traits{Budgets: bufpool.Budgets{s.budget}}}
	b.d.Info.Capabilities = provider.CapWaitsForReceive
	b.d.Receives = bufpool.NewPool(func([]byte) (uint32, io.Closer, error) { return 1, io.NopCloser(nil), nil }, b.d.Budgets, bufpool.MaxSize)
	return b
}

func (b *bench) Post(f func()) bool {
	b.posted <- f
	return true
}

func (b *bench) After(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() { b.Post(f) })
}

// pass lets time go by in a synctest bubble, with a turn of the reactor for all that is posted.
func (b *bench) pass(d time.Duration) {
	for end := time.After(d); ; b.d.submit() {
		select {
		case f := <-b.posted:
			f()
		case <-end:
			return
		}
	}
}

// nic is the bench as a provider.Device.
type nic struct {
	provider.Device
	*bench
}

func (n nic) Post(batch *provider.Batch) {
	n.sends = append(n.sends, batch.Sends...)
	for _, wr := range batch.Recvs {
		n.receives = append(n.receives, wr.ID)
	}
}

// idleQP is a provider.QP that can only be queried.
type idleQP struct {
	provider.QP
	attr provider.QPAttr
}

func (q idleQP) Query() (provider.QPAttr, error) { return q.attr, nil }

// owner records what its link tells it.
type owner struct {
	LinkOwner
	link         *Link
	lent         []SpentReceive
	sent, failed int
	broke        error
}

func (o *owner) Received(_ *verbs.Completion, buf *bufpool.Buffer, slot uint32) bool {
	o.lent = append(o.lent, SpentReceive{buf, slot})
	return true
}
func (o *owner) Sent(*verbs.Completion)         { o.sent++ }
func (o *owner) Failed(*verbs.Completion, bool) { o.failed++ }
func (o *owner) Broke(cause error)              { o.broke, o.link.stopped = cause, true }

func (o *owner) repost() {
	for _, s := range o.lent {
		o.link.Repost(s.Slot, s.Buf)
	}
	o.lent = nil
	o.link.Device.submit()
}

func (b *bench) newLink(t require.TestingT, depth uint32, q *sharedQueue) *owner {
	o := &owner{}
	o.link = &Link{
		owner: o, Device: b.d, depth: depth, maxInline: 64, shared: q, raw: idleQP{attr: provider.QPAttr{ACKTimeout: b.ackTimeout}},
		number: uint32(len(b.d.numbers.links)), cq: &completionQueue{device: b.d, attached: true},
	}
	if q == nil {
		var err error
		o.link.recv = newReceives(0, 64)
		o.link.recv.slots, err = b.d.getReceiveBuffers(4, 64)
		require.NoError(t, err)
	}
	require.NoError(t, o.link.Start())
	return o
}

// take has a message take the oldest receive, and returns a func that completes it.
func (b *bench) take(o *owner) (complete func()) {
	id := b.receives[0]
	b.receives = b.receives[1:]
	return func() { b.d.set.complete(&verbs.Completion{ID: id, QPNumber: o.link.number}) }
}

func inBubble(t *testing.T, test func(t *testing.T, b *bench)) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench()
		defer b.d.Receives.Close()
		test(t, b)
	})
}

func addSmall(link *Link) { link.AddInline(provider.OpSend, 1, nil) }

// complete routes one completion, as if it had been polled.
func (s *Set) complete(c *verbs.Completion) {
	s.fetched.completions[0], s.fetched.next, s.fetched.count = *c, 0, 1
	s.Route()
}
