package qpactor

import (
	"fmt"
	"os"
	"time"
	"unsafe"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/prefetch"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// Kernel iWARP drops a connection whose acceptor sends right behind its
	// reply, so the acceptor waits this long for the dialler to speak.
	firstSendHold = 100 * time.Millisecond
	// rnrWait is the code for 0.64 ms. The CM leaves a peer that finds no receive waiting 655 ms.
	rnrWait = 12
)

// lifeCycle is how far a connection has got with opening and closing.
type lifeCycle struct {
	// The connection's lock guards these.
	opened    bool
	owesClose bool
	// ending is set by CloseWrite or Close, and leaving by Close.
	ending, leaving bool
	// halted is set by an abort: nothing more is sent or delivered.
	halted bool
	// settled means that the connection ended well, whatever its teardown stirs up.
	settled bool
	// over is set once OnClose has begun.
	over  bool
	cause error
	// firstRefusal is what sends got before the cause was known.
	firstRefusal error
	// early is the tasks that wait for OnOpen.
	early []func()
	step  string
	reply []byte

	// These belong to the reactor.
	busy int32
	// unanswered is a request not yet accepted; asked is set once Connect or Accept has been called.
	unanswered, asked bool
	// refused means that the CM has ended the handshake with an error.
	established, disconnected, refused bool
	halfOpen, tearingDown              bool
	// peerLeft is set if the peer ended the connection before this side did.
	peerLeft bool
	// lastWord is what the CM knew of why the connection ended.
	lastWord error
	onCMWord func()
	timer    *time.Timer
	stash    []func()

	// These never change.
	dialed   chan struct{}
	listener *Listener
	peer     cmevents.ConnInfo
	version  uint8
}

// slowly runs a step off the reactor, and then, if all is still well, next on it.
func (c *Conn) slowly(l *lane.Lane, step func() error, next func()) {
	if c.phase >= draining {
		return
	}
	c.life.busy++
	l.Go(func() {
		var err error
		if !c.isHalted() {
			err = step()
		}
		c.r.Post(func() {
			if c.stepDone(err) && next != nil {
				next()
			}
		})
	})
}

func (c *Conn) isHalted() bool {
	c.box.Lock()
	defer c.box.Unlock()
	return c.life.halted
}

func (c *Conn) stepDone(err error) (goOn bool) {
	c.life.busy--
	if err != nil || c.phase >= draining || c.isHalted() {
		c.stop(err)
		return false
	}
	return true
}

// takeDevice is slow.
func (c *Conn) takeDevice() error {
	d, err := c.r.Device(c.id.Device())
	if err != nil {
		return err
	}
	fitted, err := c.set.shapeOn(&d.Traits)
	c.box.Lock()
	defer c.box.Unlock()
	c.device, c.shape, c.local = d, fitted, c.id.LocalAddr()
	c.out.readDepth = uint8(min(fitted.issues, c.life.peer.InitiatorDepth))
	c.in.window = uint16(fitted.window)
	c.flow.granted = int32(fitted.window)
	if !c.managed {
		c.out.limit = int(min(int64(min(c.out.limit, d.MaxTransfer)), d.Budgets.Limit()/2))
	}
	return err
}

// makeLink is slow.
func (c *Conn) makeLink() error {
	if err := c.set.setACKTimeout(c.id); err != nil {
		return err
	}
	link, err := c.device.NewLink(c.id, c.shape.link, (*connReactor)(c))
	c.box.Lock()
	defer c.box.Unlock()
	c.link = link
	return err
}

func (c *Conn) startLink() bool {
	c.link.Hot = prefetch.Of(c, unsafe.Offsetof(c.life))
	if err := c.link.Start(); err != nil {
		c.stop(err)
	}
	return c.phase == connecting
}

// shortenRNRWait is slow. It can fail only on a QP that is already ending.
func (c *Conn) shortenRNRWait() {
	if !c.device.IsIWARP() {
		_ = c.link.QP.Modify(verbs.QPAttr{MinRNRTimer: rnrWait}, verbs.AttrMinRNRTimer)
	}
}

func (c *Conn) connParam(userData []byte, oldest, newest uint8) cmevents.ConnParam {
	noneIfZero := func(n int) int {
		if n == 0 {
			return -1
		}
		return n
	}
	param := cmevents.ConnParam{
		PrivateData: userData, RetryCount: c.set.RetryCount,
		ResponderResources: noneIfZero(c.shape.serves), InitiatorDepth: noneIfZero(c.shape.issues),
	}
	if c.managed {
		param.PrivateData = wire.Hello{
			Oldest: oldest, Newest: newest, Window: uint16(c.shape.window),
			FrameSize: uint32(c.shape.link.RecvSize), MaxMessage: uint32(c.set.MaxMessageSize), UserData: userData,
		}.Encode()
	}
	return param
}

func (v *connReactor) CMEvent(e cmevents.Event) {
	c := (*Conn)(v)
	c.showCMEvent(e)
	resume := c.life.onCMWord
	switch {
	case e.Type == cmevents.EventDisconnected:
		c.disconnected(e.Err)
	case e.Type == cmevents.EventDeviceRemoval:
		c.deviceRemoved()
	case e.Err != nil:
		c.life.refused = true
		c.stop(c.dialError(e.Err))
	case e.Type == cmevents.EventEstablished:
		c.established(e)
	case e.Type == cmevents.EventAddrResolved:
		c.addrResolved()
	case e.Type == cmevents.EventRouteResolved:
		c.routeResolved()
	default:
		return
	}
	// On iWARP a late ESTABLISHED can come between a graceful close and its DISCONNECTED.
	if resume != nil && (e.Type != cmevents.EventEstablished || !c.life.tearingDown) {
		resume()
	}
}

func (c *Conn) established(e cmevents.Event) {
	if c.life.established || !c.life.asked {
		return
	}
	c.life.established = true
	if c.life.listener == nil {
		c.answered(e)
		return
	}
	if c.managed || c.life.opened {
		return
	}
	if !c.device.Can(provider.CapAcceptorSendsFirst) {
		c.out.muted = true
		c.r.After(firstSendHold, c.unmute)
	}
	c.open()
}

func (c *Conn) unmute() {
	c.out.muted = false
	c.flushSoon()
}

func (c *Conn) flushSoon() {
	c.box.Lock()
	defer c.box.Unlock()
	c.changed = true
	c.touch()
}

// open announces the connection. Data that trails a disconnect can still open it.
func (c *Conn) open() {
	c.box.Lock()
	if c.life.halted || c.life.cause != nil {
		c.box.Unlock()
		return
	}
	c.phase = max(c.phase, running)
	c.life.opened, c.life.owesClose, c.life.reply = true, true, nil
	if c.in.greeted = c.set.OnOpen == nil && len(c.life.early) == 0; !c.in.greeted {
		c.box.Post(c.greet)
	}
	c.releaseEarlyTasks()
	c.changed = true
	c.touch()
	c.box.Unlock()

	c.r.Counters.Opened.Add(1)
	if entry := c.r.Log.Check(zap.DebugLevel, "connection opened"); entry != nil {
		entry.Write(c.logFields()...)
	}
	c.endHandshake()
}

func (c *Conn) greet() {
	c.box.Lock()
	c.in.greeted = true
	c.box.Unlock()
	if c.set.OnOpen != nil {
		c.set.OnOpen(c)
	}
}

// endHandshake runs when the connection has opened or never will.
func (c *Conn) endHandshake() {
	if c.life.timer != nil {
		c.life.timer.Stop()
		c.life.timer = nil
	}
	if c.life.halfOpen && c.life.opened {
		c.life.halfOpen = false
		c.life.listener.halfOpen.Add(-1)
	}
	if c.life.dialed != nil {
		select {
		case <-c.life.dialed:
		default:
			close(c.life.dialed)
		}
	}
	stash := c.life.stash
	c.life.stash = nil
	for _, replay := range stash {
		replay()
	}
}

func (c *Conn) handshakeTimedOut() {
	c.box.Lock()
	defer c.box.Unlock()
	limit := fmt.Errorf("Config.HandshakeTimeout is %v", c.set.HandshakeTimeout)
	switch {
	case c.life.opened:
	case c.life.listener == nil:
		c.abortLocked(c.dialTimeout(limit))
	case c.life.established:
		c.abortLocked(protocolErrorf("the peer connected and then sent nothing (%w): %w", limit, os.ErrDeadlineExceeded))
	default:
		c.abortLocked(fmt.Errorf("the connection did not open in time (%w): %w", limit, os.ErrDeadlineExceeded))
	}
}

// post queues a callback, behind OnOpen. The lock must be held.
func (c *Conn) post(task func()) bool {
	if c.life.opened || c.phase == destroyed {
		return c.box.Post(task)
	}
	c.life.early = append(c.life.early, task)
	return true
}

func (c *Conn) releaseEarlyTasks() {
	for _, task := range c.life.early {
		c.box.Post(task)
	}
	c.life.early = nil
}

// backlog is the callbacks that wait, and those that accepted operations will add. The lock must be held.
func (c *Conn) backlog() int { return c.box.Tasks() + len(c.life.early) + int(c.out.unanswered) }
