package faulty

import (
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const pollHeldOneIn = 8

type compChannel struct {
	object
	inner provider.CompChannel
	fired *mixer[*cq]
}

func (d *device) NewCompChannel() (provider.CompChannel, error) {
	if err := d.check(NewCompChannel); err != nil {
		return nil, err
	}
	inner, err := d.inner.NewCompChannel()
	if err != nil {
		return nil, err
	}
	c := &compChannel{inner: inner}
	if c.fired, err = newMixer[*cq](inner); err != nil {
		return nil, err
	}
	c.init(d.p, d, "completion channel")
	return c, nil
}

func (c *compChannel) FD() int { return c.fired.FD() }

func (c *compChannel) Next() (provider.CQ, bool, error) {
	if err := c.p.fault(NextCQEvent); err != nil {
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
		if fired := recall(c.p, c.p.cqs, inner); fired != nil && fired.armed.Swap(false) {
			return fired, true, nil
		}
	}
}

func (c *compChannel) Close() error { return c.close(c.inner.Close, c.fired.release) }

type cq struct {
	object
	inner         provider.CQ
	channel       *compChannel
	armed, broken atomic.Bool

	mu sync.Mutex
	// ready and held have left the wrapped queue. While holding, all successes
	// in one direction go to held, so each work queue's own order is kept.
	ready, held            fifo.Queue[provider.Completion]
	holding, holdsReceives bool
	// prompt is set from a settle until the wrapped queue has been emptied.
	prompt bool
}

func (d *device) NewCQ(entries int, channel provider.CompChannel) (provider.CQ, error) {
	err := d.check(NewCQ)
	if err != nil {
		return nil, err
	}
	c := &cq{}
	if c.channel, _ = channel.(*compChannel); c.channel != nil {
		channel = c.channel.inner
	} else if channel != nil {
		return nil, syscall.EINVAL
	}
	if c.inner, err = d.inner.NewCQ(entries, channel); err != nil {
		return nil, err
	}
	c.init(d.p, d, "CQ")
	remember(d.p, d.p.cqs, c.inner, c)
	return c, nil
}

func (c *cq) Entries() int { return c.inner.Entries() }

// Arm and Poll work in the process's own memory, and so do not notice a removal.
func (c *cq) Arm() error {
	if err := c.p.fault(Arm); err != nil {
		return err
	}
	c.armed.Store(true)
	return c.inner.Arm()
}

func (c *cq) Poll(into []provider.Completion) (n int, err error) {
	if err := c.p.fault(Poll); err != nil {
		return 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for empty := false; !empty && c.ready.Len() < len(into); {
		n, err = c.inner.Poll(into)
		empty = n < len(into) || err != nil
		c.sort(into[:n])
		c.prompt = c.prompt && !empty
	}
	n = min(len(into), c.ready.Len())
	for i := range n {
		into[i] = c.ready.Pop()
	}
	return n, err
}

func (c *cq) sort(polled []provider.Completion) {
	if len(polled) == 0 || c.broken.Load() || c.device.gone() {
		return
	}
	if !c.holding && !c.prompt {
		if delay := c.p.delay(pollHeldOneIn); delay > 0 {
			c.holding, c.holdsReceives = true, c.p.random()%2 == 0
			time.AfterFunc(delay, c.settle)
		}
	}
	for _, wc := range polled {
		failed, receive := wc.Status != provider.StatusSuccess, wc.Opcode >= provider.CompletedRecv
		if c.p.config.Garbage {
			c.spoil(&wc)
		}
		switch {
		case wc.Status == provider.StatusFlushed && c.p.config.WithholdFlushes:
		case failed:
			// Its direction is unknown, so nothing may stay behind it.
			c.release()
			c.ready.Push(wc)
		case c.holding && receive == c.holdsReceives:
			c.held.Push(wc)
		default:
			c.ready.Push(wc)
		}
	}
}

func (c *cq) spoil(wc *provider.Completion) {
	if wc.Status == provider.StatusSuccess {
		if wc.Opcode <= provider.CompletedWrite {
			wc.Length = ^wc.Length
		}
		if wc.Flags&provider.WithImmediate == 0 {
			wc.Immediate = ^wc.Immediate
		}
		return
	}
	// Opcodes and flags that look real mislead the most.
	opcodes := [...]provider.CompletionOpcode{provider.CompletedSend, provider.CompletedRead, provider.CompletedRecv, provider.CompletedWriteImmediate}
	noise := c.p.random()
	*wc = provider.Completion{
		ID: wc.ID, Status: wc.Status, VendorError: wc.VendorError, QPNumber: wc.QPNumber,
		Opcode: opcodes[noise%4], Flags: provider.CompletionFlags(noise >> 2 & 3),
		Length: uint32(noise >> 32), Immediate: uint32(noise >> 16), SourceQP: uint32(noise >> 8),
		PKeyIndex: uint16(noise >> 4), SourceLID: uint16(noise >> 20), ServiceLevel: uint8(noise >> 36), PathBits: uint8(noise >> 44),
	}
}

// settle ends the delay of all that is in the queue now.
func (c *cq) settle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.prompt = true
	c.release()
}

func (c *cq) release() {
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
		forget(c.p, c.p.cqs, c.inner)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.ready, c.held = fifo.Queue[provider.Completion]{}, fifo.Queue[provider.Completion]{}
		if c.channel != nil {
			c.channel.fired.Extract(func(fired *cq) bool { return fired == c })
		}
	})
}
