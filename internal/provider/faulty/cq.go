package faulty

import (
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// If Config.MaxDelay is set, a poll that finds completions starts a delay with a chance of 1 in
// pollHeldOneIn.
const pollHeldOneIn = 8

type compChannel struct {
	object
	inner provider.CompChannel
	// fired holds the CQs that were armed when their delayed completions were released.
	fired *mergedQueue[*cq]
}

func (d *device) NewCompChannel() (provider.CompChannel, error) {
	if err := d.check(NewCompChannel); err != nil {
		return nil, err
	}
	inner, err := d.inner.NewCompChannel()
	if err != nil {
		return nil, err
	}
	fired, err := newMergedQueue[*cq](inner)
	if err != nil {
		return nil, err
	}
	c := &compChannel{inner: inner, fired: fired}
	c.init(d.provider, d, "completion channel")
	return c, nil
}

func (c *compChannel) FD() int { return c.fired.FD() }

func (c *compChannel) Next() (provider.CQ, bool, error) {
	if err := c.provider.fault(NextCQEvent); err != nil {
		return nil, false, err
	}
	if fired, ok, _ := c.fired.Next(); ok {
		return fired, true, nil
	}
	for {
		inner, ok, err := c.inner.Next()
		if !ok {
			return nil, false, err
		}
		fired := lookup(c.provider, c.provider.cqs, inner)
		if fired != nil && fired.armed.Swap(false) {
			return fired, true, nil
		}
	}
}

func (c *compChannel) Close() error { return c.close(c.inner.Close, c.fired.release) }

// cq wraps a completion queue, whose completions it may delay, drop or fill with garbage.
//
// A delay holds back either all successful sends or all successful receives, while the other
// direction passes. So the completions of each work queue stay in order, as verbs promises.
type cq struct {
	object
	inner   provider.CQ
	channel *compChannel
	armed   atomic.Bool
	// broken is set by BreakCQs. From then on all completions are dropped.
	broken atomic.Bool

	mu sync.Mutex
	// ready and held are completions that have been taken from the inner queue. Poll returns those
	// in ready, and those in held are being delayed.
	ready, held fifo.Queue[provider.Completion]
	// holding is set during a delay, and holdsReceives says which direction it applies to.
	holding, holdsReceives bool
	// draining keeps a new delay from starting. It is set from a call of endDelay until the inner
	// queue has been emptied.
	draining bool
}

func (d *device) NewCQ(entries int, channel provider.CompChannel) (provider.CQ, error) {
	if err := d.check(NewCQ); err != nil {
		return nil, err
	}
	wrapper, _ := channel.(*compChannel)
	if wrapper != nil {
		channel = wrapper.inner
	} else if channel != nil {
		return nil, syscall.EINVAL
	}
	inner, err := d.inner.NewCQ(entries, channel)
	if err != nil {
		return nil, err
	}
	c := &cq{inner: inner, channel: wrapper}
	c.init(d.provider, d, "CQ")
	store(d.provider, d.provider.cqs, c.inner, c)
	return c, nil
}

func (c *cq) Entries() int { return c.inner.Entries() }

// Arm does not fail when the device has been removed, and neither does Poll. On a real stack both
// work in the process's own memory, and so do not notice.
func (c *cq) Arm() error {
	if err := c.provider.fault(Arm); err != nil {
		return err
	}
	c.armed.Store(true)
	return c.inner.Arm()
}

func (c *cq) Poll(into []provider.Completion) (n int, err error) {
	if err := c.provider.fault(Poll); err != nil {
		return 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for empty := false; !empty && c.ready.Len() < len(into); {
		n, err = c.inner.Poll(into)
		empty = n < len(into) || err != nil
		c.enqueueLocked(into[:n])
		if empty {
			c.draining = false
		}
	}
	n = min(len(into), c.ready.Len())
	for i := range n {
		into[i] = c.ready.Pop()
	}
	return n, err
}

// enqueueLocked puts completions from the inner queue into ready or held, or drops them.
func (c *cq) enqueueLocked(polled []provider.Completion) {
	if len(polled) == 0 || c.broken.Load() || c.device.gone() {
		return
	}
	if !c.holding && !c.draining {
		if delay := c.provider.delay(pollHeldOneIn); delay > 0 {
			c.holding = true
			c.holdsReceives = c.provider.random()%2 == 0
			time.AfterFunc(delay, c.endDelay)
		}
	}
	for _, wc := range polled {
		isReceive := wc.Opcode >= provider.CompletedRecv
		if c.provider.config.Garbage {
			c.addGarbage(&wc)
		}
		switch {
		case wc.Status == provider.StatusFlushed && c.provider.config.WithholdFlushes:
			// The completion is dropped.
		case wc.Status != provider.StatusSuccess:
			// A failed completion has no valid opcode. It may belong to the direction that is being
			// held, so it must not overtake those completions.
			c.releaseLocked()
			c.ready.Push(wc)
		case c.holding && isReceive == c.holdsReceives:
			c.held.Push(wc)
		default:
			c.ready.Push(wc)
		}
	}
}

// addGarbage changes the fields of wc that verbs leaves undefined.
func (c *cq) addGarbage(wc *provider.Completion) {
	if wc.Status == provider.StatusSuccess {
		if wc.Opcode <= provider.CompletedWrite {
			wc.Length = ^wc.Length
		}
		if wc.Flags&provider.WithImmediate == 0 {
			wc.Immediate = ^wc.Immediate
		}
		return
	}
	// Only four fields of a failed completion are valid. In the others, values that look real are
	// the most likely to mislead.
	opcodes := [...]provider.CompletionOpcode{
		provider.CompletedSend, provider.CompletedRead, provider.CompletedRecv, provider.CompletedWriteImmediate,
	}
	noise := c.provider.random()
	*wc = provider.Completion{
		ID:          wc.ID,
		Status:      wc.Status,
		VendorError: wc.VendorError,
		QPNumber:    wc.QPNumber,

		Opcode:       opcodes[noise%uint64(len(opcodes))],
		Flags:        provider.CompletionFlags((noise >> 2) & 3),
		Length:       uint32(noise >> 32),
		Immediate:    uint32(noise >> 16),
		SourceQP:     uint32(noise >> 8),
		PKeyIndex:    uint16(noise >> 4),
		SourceLID:    uint16(noise >> 20),
		ServiceLevel: uint8(noise >> 36),
		PathBits:     uint8(noise >> 44),
	}
}

// endDelay lets Poll return every completion that has come so far, held or still in the inner
// queue, without further delay.
func (c *cq) endDelay() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draining = true
	c.releaseLocked()
}

// releaseLocked makes the held completions ready, and raises an event for them if the CQ is armed.
func (c *cq) releaseLocked() {
	c.holding = false
	if c.held.Len() == 0 {
		return
	}
	for c.held.Len() > 0 {
		c.ready.Push(c.held.Pop())
	}
	if c.channel != nil && !c.closed.Load() && c.armed.Swap(false) {
		c.channel.fired.Push(c)
	}
}

func (c *cq) Close() error {
	return c.close(c.inner.Close, func() {
		remove(c.provider, c.provider.cqs, c.inner)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.ready = fifo.Queue[provider.Completion]{}
		c.held = fifo.Queue[provider.Completion]{}
		if c.channel != nil {
			c.channel.fired.Extract(func(fired *cq) bool { return fired == c })
		}
	})
}
