package qpactor

import (
	"cmp"
	"errors"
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
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

const (
	// Kernel iWARP drops a connection whose acceptor sends right behind its
	// reply, so the acceptor waits this long for the dialler to speak.
	firstSendHold = 100 * time.Millisecond
	// rnrWait is the code for 0.64 ms. The CM leaves a peer that finds no receive waiting 655 ms.
	rnrWait = 12
)

// cmState is where a connection stands with the connection manager.
type cmState uint8

const (
	cmResolvingAddr cmState = iota
	cmResolvingRoute
	// cmPreparing is a dialler that is making its QP.
	cmPreparing
	// cmRequested is a peer's request that has yet to be accepted or rejected.
	cmRequested
	// cmConnecting follows the call of Connect or Accept.
	cmConnecting
	cmEstablished
	// In these two the CM has nothing more to say. cmFailed follows an error, a rejection or the device's removal.
	cmDisconnected
	cmFailed
)

// handshake is a connection's dealings with the CM, from the first step to the last.
type handshake struct {
	// state changes under the lock, and only in enterCM.
	state cmState
	// agreement and peerDepth are what the peer's private data and parameters have said.
	agreement managed.Agreement
	peerDepth int
	// packetSize is the largest packet that a managed acceptor's port takes, or 0. The step that makes the QP sets it.
	packetSize int
	// reply is the private data with which to accept or reject. The lock guards it until OnRequest has returned.
	reply []byte
	// successor takes over the id and the place in the listener's limits, after AcceptWith. The lock guards it.
	successor *Conn
	// alarm bounds the present wait for the CM or the peer.
	alarm alarm

	// connected says whether the peer knew of the connection when its teardown
	// began, and peerLeft that the peer ended it before this side did.
	connected, peerLeft bool
	// qpIsKept is set while the QP works on after this side's disconnect.
	qpIsKept bool
	// disconnectErr is what the CM knew of why it ended.
	disconnectErr error
	// packets is asked for only once the connection has failed.
	packets packetSizes
}

// enterCM moves the CM's state forward, and reports false for news that is stale.
func (c *Conn) enterCM(next cmState) bool {
	now := c.handshake.state
	// A request stays one until it is answered, since even a peer that has left is owed a rejection.
	if next <= now || now == cmRequested && next != cmConnecting || next == cmEstablished && now != cmConnecting {
		return false
	}
	c.actor.Lock()
	defer c.actor.Unlock()
	c.handshake.state = next
	return true
}

func (v *connEvents) CMEvent(e cmevents.Event) {
	c := (*Conn)(v)
	show(&c.core, c.settings.OnCMEvent, c, &e)
	switch {
	case e.Type == cmevents.EventDisconnected:
		c.enterCM(cmDisconnected)
		c.handshake.disconnectErr, c.handshake.peerLeft = e.Err, c.stage < stageStopping
		c.stop(nil)
	case e.Type == cmevents.EventDeviceRemoval:
		c.enterCM(cmFailed)
		c.deviceRemoved()
	case e.Err != nil:
		c.enterCM(cmFailed)
		c.fail(dialError(e.Err))
	case e.Type == cmevents.EventEstablished && c.enterCM(cmEstablished):
		c.established(e)
		if c.stage >= stageStopping {
			c.stop(nil)
		}
	case e.Type == cmevents.EventAddrResolved && c.enterCM(cmResolvingRoute):
		c.runStep(c.reactor.Lanes.Setup, c.resolveRoute, nil)
	case e.Type == cmevents.EventRouteResolved && c.enterCM(cmPreparing):
		c.runStep(c.reactor.Lanes.Setup, c.prepare, c.connect)
	}
}

// resolveRoute sets the ACK timeout first, since only then does it travel with the request. It may block.
func (c *Conn) resolveRoute() error {
	if err := c.settings.setACKTimeout(c.id); err != nil {
		return err
	}
	return c.id.ResolveRoute(0)
}

// prepare takes a connection from a resolved id to a QP. It may block.
func (c *Conn) prepare() error {
	if err := c.fitToDevice(); err != nil {
		return err
	}
	return c.createQP()
}

// fitToDevice opens the id's device, and sizes the queues for it. It may block.
func (c *Conn) fitToDevice() error {
	if err := c.acquireDevice(); err != nil {
		return err
	}
	return c.sizeQueues()
}

// sizeQueues fits the queues to the device, which need not be open yet. It never waits.
func (c *Conn) sizeQueues() error {
	d := c.device
	spec, depths, err := c.settings.fitTo(&d.Traits)
	c.actor.Lock()
	defer c.actor.Unlock()
	c.spec, c.depths = spec, depths
	if !c.managed {
		c.outbox.limit = int(min(int64(min(c.outbox.limit, d.MaxTransfer)), d.Budgets.Limit()/2))
	}
	if c.listener != nil {
		c.meetPeerLocked()
	}
	return err
}

// meetPeerLocked settles the terms, once both the device and the peer's side of the handshake are known.
func (c *Conn) meetPeerLocked() {
	c.outbox.readDepth = uint8(min(c.depths.issues, c.handshake.peerDepth))
	if c.managed {
		c.session = managed.NewSession(c.ownLimits(), c.handshake.agreement)
		c.outbox.limit = min(c.outbox.limit, c.handshake.agreement.Peer.MaxMessage)
	}
}

func (c *Conn) ownLimits() managed.Limits {
	return managed.Limits{
		Window: c.depths.window, FrameSize: c.spec.RecvSize, MaxMessage: c.settings.MaxMessageSize,
		LargestCopy: min(c.device.LinkShare/4, 64<<10), PacketSize: c.handshake.packetSize,
	}
}

// createQP may block.
func (c *Conn) createQP() error {
	if c.listener != nil {
		if err := cmp.Or(c.settings.setACKTimeout(c.id), c.findPacketSize()); err != nil {
			return err
		}
	}
	if err := c.createLink((*connEvents)(c)); err != nil {
		return err
	}
	// A managed connection's pings and close ask for completions, so its messages need none of their own.
	if c.managed && c.settings.OnCompletion == nil {
		c.link.SendQuietly()
	}
	if c.managed && c.device.Has(provider.QuirkResendsSlowly) {
		c.link.WatchTail()
	}
	c.link.Hot = prefetch.Of(c, unsafe.Offsetof(c.core)+unsafe.Offsetof(core{}.life))
	return nil
}

// laneFor returns usual, unless the device's CM calls wait for the peer.
func (c *Conn) laneFor(usual *lane.Lane) *lane.Lane {
	if c.device != nil && c.device.Has(provider.QuirkCMCallsWaitForPeer) {
		return c.reactor.Lanes.Blocking
	}
	return usual
}

func (c *Conn) connParam(privateData []byte) cmevents.ConnParam {
	const none = -1
	return cmevents.ConnParam{
		PrivateData: privateData, RetryCount: c.settings.RetryCount, MinRNRTimer: rnrWait, KeepQP: true, Tune: c.tune,
		ResponderResources: cmp.Or(c.depths.serves, none), InitiatorDepth: cmp.Or(c.depths.issues, none),
	}
}

// tune has the last word on the QP's attributes. Both sides read the same acceptance, and so choose the same packet size.
func (c *Conn) tune(acceptance []byte, t *cmevents.Tuning) {
	// A dialler reads the acceptance again once it is established, and reports what is wrong with it then.
	if agreement, _ := c.settings.readHandshake(acceptance); agreement.Peer.PacketSize > 0 {
		t.PathMTU = min(t.PathMTU, agreement.Peer.PacketSize)
	}
}

// readHandshake returns the user's part of a peer's private data, and on a managed connection what the rest settles.
func (s *settings) readHandshake(privateData []byte) (managed.Agreement, error) {
	if s.Raw {
		return managed.Agreement{UserData: privateData}, nil
	}
	agreement, err := managed.Agree(privateData)
	if errors.Is(err, wire.ErrNoHello) {
		return agreement, ErrNotManaged
	} else if err != nil {
		return agreement, fmt.Errorf("%w: %w", ErrProtocol, err)
	}
	return agreement, nil
}

func (c *Conn) established(e cmevents.Event) {
	switch {
	case c.listener == nil:
		c.accepted(e)
	case c.managed || c.life.opened:
		// A managed acceptor opens on the dialler's first frame.
	default:
		if !c.device.Can(provider.CapAcceptorSendsFirst) {
			c.outbox.muted = true
			c.reactor.After(firstSendHold, c.unmute)
		}
		c.announce()
	}
}

func (c *Conn) unmute() {
	c.outbox.muted = false
	c.scheduleFlush()
}

// announce opens the connection, if it still can.
func (c *Conn) announce() {
	if !c.open() {
		return
	}
	c.reactor.Counters.Opened.Add(1)
	if c.listener != nil {
		c.listener.halfOpen.Add(-1)
	}
	if entry := c.reactor.Log.Check(zap.DebugLevel, "connection opened"); entry != nil {
		entry.Write(c.logFields()...)
	}
	if c.stage == stageOpen {
		c.handshake.alarm.stop()
		c.opening.resume()
	}
}

// handshakeLimitError is the cause of a handshake that has had all of its time.
type handshakeLimitError time.Duration

func (l handshakeLimitError) Error() string {
	return fmt.Sprintf("Config.HandshakeTimeout is %v", time.Duration(l))
}

func (handshakeLimitError) Unwrap() error { return os.ErrDeadlineExceeded }

// requestTimedOut is for an acceptor. A dialler's limit is in its context.
func (c *Conn) requestTimedOut() {
	limit := handshakeLimitError(c.settings.HandshakeTimeout)
	if c.handshake.state == cmEstablished {
		c.abort(protocolErrorf("the peer connected and then sent nothing (%w): %w", limit, os.ErrDeadlineExceeded))
	} else {
		c.abort(fmt.Errorf("the connection did not open in time (%w): %w", limit, os.ErrDeadlineExceeded))
	}
}

// confirmHandshake makes the CM finish a handshake whose last message was lost.
func (c *Conn) confirmHandshake() {
	if c.handshake.state == cmConnecting && c.listener != nil {
		c.reactor.Lanes.Setup.Go(func() { _ = c.id.NotifyEstablished() })
	}
}
