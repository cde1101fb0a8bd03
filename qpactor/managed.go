package qpactor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/internal/reassembly"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

const (
	// A peer's frame size is followed up to this, or up to our own, so that it cannot make us pin much.
	generousFrame = 64 << 10
	// A kernel iWARP server can leave a first frame unread until more bytes come.
	firstFrameRepeat = 250 * time.Millisecond
)

// flow is the managed protocol's state, which docs/wire-formats.md describes.
type flow struct {
	// credits and controlCredits are the frames that the peer will take.
	credits, peerWindow int32
	frameSize           uint32
	// granted is the data frames that the peer may still send. owed and
	// controlOwed are the credits to return, and withheld those that wait for room to assemble.
	granted, owed, withheld     int32
	controlCredits, controlOwed uint8
	// pinged is set until any frame has gone to a peer that pinged.
	pinged bool
	// heard is set by every frame, and cleared by the sweep.
	heard, everHeard bool
	// signals wait for a control frame.
	signals wire.Signals

	endSent, leaveSent, endSeen bool
	peerEnded, peerLeaving      bool
	broken                      bool
	// assembled is the bytes of reassembled messages that the handler has yet to finish with.
	assembled int64
	partial   reassembly.Message
}

func (c *Conn) meet(hello wire.Hello) {
	c.peerData = hello.UserData
	c.out.limit = int(min(uint32(c.out.limit), hello.MaxMessage))
	c.flow.credits, c.flow.peerWindow = int32(hello.Window), int32(hello.Window)
	c.flow.controlCredits = wire.ControlWindow
	c.flow.frameSize = min(hello.FrameSize, uint32(max(generousFrame, c.set.RecvSize)))
}

func (c *Conn) repeatFirstFrame() {
	if !c.managed || !c.device.IsIWARP() || c.flow.everHeard {
		return
	}
	c.life.timer = c.r.After(firstFrameRepeat, func() {
		c.box.Lock()
		defer c.box.Unlock()
		if c.life.timer = nil; !c.flow.everHeard && !c.flow.heard {
			c.flow.signals |= wire.Ping
			c.touch()
		}
	})
}

// stamp writes a frame's header, which returns all the credits that are owed.
func (f *flow) stamp(into []byte, kind wire.Kind, value uint32) {
	wire.Header{Kind: kind, ControlCredits: f.controlOwed, Credits: uint16(f.owed), Value: value}.Put(into)
	f.granted += f.owed
	f.owed, f.controlOwed, f.pinged = 0, 0, false
}

// beforeMessages settles what is owed, and keeps a full send queue from starving control frames.
func (c *Conn) beforeMessages() {
	f := &c.flow
	if f.withheld > 0 && f.assembled < int64(c.set.HighWater) &&
		(f.partial.Missing() == 0 || c.r.Reassembly.Admit(&f.partial, (*connReactor)(c))) {
		f.owed, f.withheld = f.owed+f.withheld, 0
	}
	if c.out.items.Len() > 0 && (f.signals != 0 || f.credits == 0 || c.out.items.At(0).op != nil) {
		c.postControl()
	}
}

func (c *Conn) postControl() {
	f := &c.flow
	if c.life.ending && c.out.items.Len() == 0 && c.out.reads == 0 {
		if !f.endSent {
			f.endSent, f.signals = true, f.signals|wire.End
		}
		if c.life.leaving && !f.leaveSent && !f.peerLeaving {
			f.leaveSent, f.signals = true, f.signals|wire.Leave
		}
	}
	// Returning control credits takes one, so they go back two at a time or the exchange would never end.
	if f.signals == 0 && !f.pinged && f.controlOwed < 2 && (2*f.owed < int32(c.in.window) || f.peerEnded) {
		return
	}
	// The last control credit is spent only on a frame that returns one, so that both sides cannot run out.
	if f.controlCredits == 0 || f.controlCredits == 1 && f.controlOwed == 0 {
		return
	}
	header := c.addControlFrame()
	if header == nil {
		c.out.wantsRoom = true
		return
	}
	f.controlCredits--
	f.stamp(header, wire.Control, uint32(f.signals))
	f.signals = 0
}

func (c *Conn) addControlFrame() (header []byte) {
	k := c.link
	if !k.Room() {
		return nil
	}
	if k.FitsInline(wire.HeaderSize) {
		return k.Inline(k.AddSend(provider.OpSend), wire.HeaderSize, nil)
	}
	frame := k.Buffer(c.device.Sends, 0)
	if frame == nil {
		return nil
	}
	wr := k.AddSend(provider.OpSend)
	k.Gather(wr, frame, 0, wire.HeaderSize)
	k.Track(wr, reactor.Cargo{Own: frame})
	return frame.Mem
}

// takeWholeMessage accounts for the usual frame: a whole message within its
// credits, which can stay in its buffer. Any other it leaves to receivedFrame.
func (c *Conn) takeWholeMessage(buf *bufpool.Buffer, length uint32) bool {
	f := &c.flow
	h, _ := wire.ParseHeader(buf.Mem[bufpool.Headroom-wire.HeaderSize:])
	if h.Kind != wire.Begin || uint64(h.Value)+wire.HeaderSize != uint64(length) || int(h.Value) > c.set.MaxMessageSize ||
		h.ControlCredits != 0 || int32(h.Credits) > f.peerWindow-f.credits || f.credits == 0 ||
		f.granted == 0 || f.peerEnded || f.broken || f.partial.Missing() > 0 || c.link.ReceivesAreLow() {
		return false
	}
	f.credits += int32(h.Credits)
	f.granted--
	f.heard = true
	return true
}

// receivedFrame takes a receive on a managed connection. Only a whole message keeps its buffer.
func (c *Conn) receivedFrame(a *arrival) {
	buf, assembling := a.buf, c.flow.partial.Missing() > 0
	var err error
	c.box.Lock()
	c.flow.heard = true
	if !c.flow.broken {
		err = c.readFrame(a)
	}
	c.box.Unlock()
	if a.kind != inReceive || err != nil || c.flow.broken {
		c.link.Repost(a.slot, buf)
	}
	if err != nil {
		c.flow.broken = true
		c.stop(err)
	} else if assembling && c.flow.partial.Missing() == 0 {
		c.r.Reassembly.Notify()
	}
}

func (c *Conn) readFrame(a *arrival) error {
	f := &c.flow
	if a.kind == written {
		if err := f.spendCredit(); err != nil {
			return err
		}
		a.buf = nil
		c.arrived(a)
		return nil
	}

	frame := a.buf.Mem[bufpool.Headroom-wire.HeaderSize:]
	h, ok := wire.ParseHeader(frame[:min(int(a.size), len(frame))])
	if !ok {
		return protocolErrorf("a frame of %d bytes is shorter than its header", a.size)
	}
	a.size -= wire.HeaderSize
	if h.Credits != 0 || h.ControlCredits != 0 {
		if int32(h.Credits) > f.peerWindow-f.credits || h.ControlCredits > wire.ControlWindow-f.controlCredits {
			return protocolErrorf("the peer returned more credits than had been spent")
		}
		starved := f.credits == 0 || f.controlCredits <= 1
		f.credits += int32(h.Credits)
		f.controlCredits += h.ControlCredits
		if starved {
			c.touch()
		}
	}
	if h.Kind == wire.Control {
		a.kind = copied
		return c.readControl(wire.Signals(h.Value), a.size)
	}
	if err := f.spendCredit(); err != nil {
		return err
	}
	if h.Kind != wire.Begin || h.Value != a.size || f.partial.Missing() > 0 || int(h.Value) > c.set.MaxMessageSize {
		return c.readFragment(h, a)
	}
	if c.link.ShortOfReceives() {
		a.kind, a.buf = copied, bufpool.Copy(a.buf.Payload(int(a.size)))
	}
	c.arrived(a)
	return nil
}

func (f *flow) spendCredit() error {
	if f.granted == 0 {
		return protocolErrorf("the peer sent more frames than it had credits for")
	}
	if f.peerEnded {
		return protocolErrorf("the peer sent data after its end")
	}
	f.granted--
	return nil
}

func (c *Conn) readFragment(h wire.Header, a *arrival) error {
	f := &c.flow
	switch {
	case h.Kind != wire.Begin && h.Kind != wire.More:
		return protocolErrorf("a frame of unknown kind %d", h.Kind)
	case h.Kind == wire.More && (f.partial.Missing() == 0 || int64(h.Value) != int64(f.partial.Arrived())):
		return protocolErrorf("a frame continues a message at byte %d, and %d have arrived", h.Value, f.partial.Arrived())
	case h.Kind == wire.Begin && f.partial.Missing() > 0:
		return protocolErrorf("a message began inside another")
	case h.Kind == wire.Begin && int64(h.Value) > int64(c.set.MaxMessageSize):
		return protocolErrorf("%w: %d bytes, and Config.MaxMessageSize is %d", ErrTooLarge, h.Value, c.set.MaxMessageSize)
	case h.Kind == wire.Begin:
		f.partial.Begin(int(h.Value))
		c.changed = true
	}
	if a.size == 0 || int(a.size) > f.partial.Missing() {
		return protocolErrorf("a frame of %d bytes, where its message lacks %d", a.size, f.partial.Missing())
	}
	c.r.Reassembly.Add(&f.partial, a.buf.Payload(int(a.size)))
	c.clock.active, c.clock.assembling = true, true
	a.kind = assembled
	if f.partial.Missing() > 0 {
		f.withheld++
		c.touch()
		return nil
	}
	a.size = uint32(f.partial.Arrived())
	f.assembled += int64(a.size)
	parts := c.r.Reassembly.End(&f.partial)
	if a.buf = parts.Single(); a.buf == nil {
		a.parts = new(parts)
	}
	c.arrived(a)
	return nil
}

func (c *Conn) readControl(signals wire.Signals, payload uint32) error {
	f := &c.flow
	f.controlOwed++
	switch {
	case f.controlOwed > wire.ControlWindow:
		return protocolErrorf("the peer sent more control frames than it had credits for")
	case payload != 0 || signals&^wire.KnownSignals != 0:
		return protocolErrorf("a control frame with signals %#x and %d bytes of payload", uint32(signals), payload)
	case signals&wire.End != 0 && (f.peerEnded || f.partial.Missing() > 0):
		return protocolErrorf("the peer ended twice, or inside a message")
	case signals&wire.Leave != 0 && (f.peerLeaving || !f.peerEnded && signals&wire.End == 0):
		return protocolErrorf("the peer left twice, or before its end")
	case signals&wire.EndSeen != 0 && !f.endSent:
		return protocolErrorf("the peer confirmed an end that was never sent")
	}
	f.pinged = f.pinged || signals&wire.Ping != 0
	f.endSeen = f.endSeen || signals&wire.EndSeen != 0
	if signals&wire.End != 0 {
		f.peerEnded = true
		f.signals |= wire.EndSeen
	}
	if signals&wire.Leave != 0 {
		f.peerLeaving = true
		c.queueArrival(&arrival{kind: peerLeave})
	} else if signals&wire.End != 0 {
		c.queueArrival(&arrival{kind: peerEnd})
	}
	c.touch()
	return nil
}
