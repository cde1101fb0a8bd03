package qpactor

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/prefetch"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

// This file has the parts of the handshake that both sides share. The dialler's own part is in
// conn_dial.go, and the acceptor's part is in conn_accept.go. A function that may block runs as a
// step, off the reactor (core_step.go). All others run on the reactor.

const (
	// rnrTimer is InfiniBand's code for 0.64 ms. It is how long a peer waits before it repeats a
	// message that found no receive. The CM's own choice would make that 655 ms.
	rnrTimer = 12
	// However large a frame the peer takes, this side copies no more than this into one.
	largestFrameCopy = 64 << 10
)

// handshake is what a connection learns and decides while it opens.
type handshake struct {
	cm lifecycle.CM
	// agreement is what the peer's private data has settled.
	agreement managed.Agreement
	// peerDepth is how many READs and atomics the peer lets this side issue at once.
	peerDepth int
	// packetSize is the largest packet that a managed acceptor's port takes, or 0.
	packetSize int
	// heardFromPeer is set by the first receive.
	heardFromPeer bool

	// reply is the private data with which to accept or reject. successor is the connection that
	// AcceptWith has made to take the place of this connection. The lock guards both until
	// OnRequest returns.
	reply     []byte
	successor *Conn

	// alarm bounds the present wait for the CM or the peer, also during the teardown.
	alarm alarm
}

// CMEvent takes one of the connection manager's events for the connection's id.
func (v *connEvents) CMEvent(event cmevents.Event) {
	c := (*Conn)(v)
	cm := &c.handshake.cm
	c.observeCMEvents(event)
	switch {
	case event.Type == cmevents.EventDisconnected:
		cm.NoteDisconnected(&c.life)
		c.teardown.disconnectErr = event.Err
		c.stop(nil)
	case event.Type == cmevents.EventDeviceRemoval:
		cm.Advance(lifecycle.Failed)
		c.deviceRemoved()
	case event.Err != nil:
		cm.Advance(lifecycle.Failed)
		c.fail(explainRejection(event.Err))
	case event.Type == cmevents.EventEstablished:
		c.established(event)
	}
}

func (c *Conn) observeCMEvents(events ...cmevents.Event) {
	for i := range events {
		observe(&c.core, c.settings.OnCMEvent, c, &events[i])
	}
}

func (c *Conn) established(event cmevents.Event) {
	// The event is stale if the connection has failed or ended meanwhile.
	if !c.handshake.cm.Advance(lifecycle.Established) {
		return
	}
	if c.listener == nil {
		c.dialEstablished(event)
	} else {
		c.acceptEstablished()
	}
	if c.life.HasStopped() {
		// The teardown may have been waiting for this event.
		c.stop(nil)
	}
}

// prepare takes a connection from an id that has its device to a QP. It may block.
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

// sizeQueues fits the queues to the device, which need not be open yet. It never blocks.
func (c *Conn) sizeQueues() error {
	spec, depths, err := c.settings.fitTo(&c.device.Traits)
	c.actor.Lock()
	defer c.actor.Unlock()
	c.spec = spec
	c.depths = depths
	if !c.managed {
		// A raw message is one request, and may have to be copied whole into registered memory.
		largest := min(int64(c.device.MaxTransfer), c.device.Budgets.Limit()/2)
		c.outbox.largestMessage = int(min(int64(c.outbox.largestMessage), largest))
	}
	if c.listener != nil {
		c.agreeWithPeerLocked()
	}
	return err
}

// agreeWithPeerLocked settles the connection's limits, once both the device and the peer's side of
// the handshake are known.
func (c *Conn) agreeWithPeerLocked() {
	c.outbox.readDepth = uint8(min(c.depths.issues, c.handshake.peerDepth))
	if c.managed {
		c.session = managed.NewSession(c.ownLimits(), c.handshake.agreement)
		c.outbox.largestMessage = min(c.outbox.largestMessage, c.handshake.agreement.Peer.MaxMessage)
	}
}

func (c *Conn) ownLimits() managed.Limits {
	return managed.Limits{
		Window:      c.depths.window,
		FrameSize:   c.spec.RecvSize,
		MaxMessage:  c.settings.MaxMessageSize,
		LargestCopy: min(c.device.LinkShare/4, largestFrameCopy),
		PacketSize:  c.handshake.packetSize,
	}
}

// createQP makes the QP and sets how it asks for completions. It may block.
func (c *Conn) createQP() error {
	if c.listener != nil {
		if err := setACKTimeout(c.id, c.settings.ACKTimeout); err != nil {
			return err
		}
		if err := c.findPacketSize(); err != nil {
			return err
		}
	}
	if err := c.createLink((*connEvents)(c)); err != nil {
		return err
	}
	// A managed connection's pings and close ask for completions, so its messages need not.
	if c.managed && c.settings.OnCompletion == nil {
		c.link.SendQuietly()
	}
	if c.managed && c.device.Has(provider.QuirkResendsSlowly) {
		c.link.WatchTail()
	}
	// The fields that a message touches end with the first byte of life.
	c.link.Hot = prefetch.Of(c, unsafe.Offsetof(c.core)+unsafe.Offsetof(core{}.life)+1)
	return nil
}

// laneFor returns the lane for a call to the CM. It returns usual, unless the device's calls wait
// for the peer, and so could hold that lane up for minutes.
func (c *Conn) laneFor(usual *lane.Lane) *lane.Lane {
	if c.device != nil && c.device.Has(provider.QuirkCMCallsWaitForPeer) {
		return c.reactor.Lanes.Blocking
	}
	return usual
}

// connParam returns the parameters for Connect or Accept.
func (c *Conn) connParam(privateData []byte) cmevents.ConnParam {
	// To ConnParam a depth of 0 means the default.
	const none = -1
	return cmevents.ConnParam{
		PrivateData:        privateData,
		ResponderResources: cmp.Or(c.depths.serves, none),
		InitiatorDepth:     cmp.Or(c.depths.issues, none),
		RetryCount:         c.settings.RetryCount,
		MinRNRTimer:        rnrTimer,
		KeepQP:             true,
		Tune:               c.tune,
	}
}

// tune lowers the QP's packet size to what the acceptor's port takes. Both sides read that from the
// same acceptance, and so choose the same size.
func (c *Conn) tune(acceptance []byte, tuning *cmevents.Tuning) {
	// A dialler reads the acceptance again once it is established, and reports any error then.
	agreement, _ := c.settings.readHandshake(acceptance)
	if agreement.Peer.PacketSize > 0 {
		tuning.PathMTU = min(tuning.PathMTU, agreement.Peer.PacketSize)
	}
}

// readHandshake reads a peer's private data. On a raw connection all of it is the user's.
func (s *settings) readHandshake(privateData []byte) (managed.Agreement, error) {
	if s.Raw {
		return managed.Agreement{UserData: privateData}, nil
	}
	agreement, err := managed.Agree(privateData)
	if errors.Is(err, wire.ErrNoHello) {
		return agreement, ErrNotManaged
	}
	if err != nil {
		return agreement, fmt.Errorf("%w: %w", ErrProtocol, err)
	}
	return agreement, nil
}

// announce opens the connection, unless it is too late for that.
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
	// If the connection has already stopped, the teardown is using the alarm.
	if c.life.IsOpen() {
		c.handshake.alarm.stop()
		c.opening.end()
	}
}
