package timeouts

import "time"

const (
	// A connection that has been idle for trimAfter gives back the memory of its queues.
	trimAfter = time.Second
	// A peer that keeps sending can draw a close out to this many times Limits.Close.
	longestClose = 10
)

// Conn is how long a connection has been in each state that has a limit. The zero value is ready.
type Conn struct {
	unfinished stopwatch
	stalled    stopwatch
	idle       stopwatch
	// During a close, bothQuiet runs while neither side makes progress, and sendsQuiet while this
	// side makes none.
	bothQuiet  stopwatch
	sendsQuiet stopwatch

	// silent counts from the peer's last frame, and unanswered from the keepalive that followed.
	silent        time.Duration
	unanswered    time.Duration
	sentKeepalive bool
}

// State is the conditions that decide which of a connection's limits apply.
type State struct {
	// Closing is set once a graceful close has been asked for.
	Closing bool
	// SendsBlocked is set while replies hold back the handler, or sends lack registered memory.
	SendsBlocked bool
	// Assembling is set while a message of the peer's has arrived only in part.
	Assembling bool
}

// Shortest returns the shortest limit that applies to a connection in that state, or zero if none
// does. It tells the sweep how often to tick.
func (l Limits) Shortest(s State) time.Duration {
	if s.Closing {
		l.Idle = 0
	} else {
		l.Close = 0
	}
	if !s.SendsBlocked && !s.Assembling {
		l.Stall = 0
	}
	return Shortest(l.Peer, l.Idle, l.Stall, l.Close)
}

// Observation is a connection's state, and what it has seen since the last tick.
type Observation struct {
	State

	// MessageMoved is set if a message was sent, received or delivered.
	MessageMoved bool
	// SendsMoved is set if requests of the user's were posted or completed.
	SendsMoved bool
	// PeerReportedProgress is set if the peer answered a ping by saying that it is getting on.
	PeerReportedProgress bool
	// OnlyPeerSeesProgress is set while a long message of this side's may be waiting for memory at
	// the peer, or the peer's handler may be working through a pack.
	OnlyPeerSeesProgress bool

	// PeerOwesBytes is set if the peer was free to send more of its message, and sent none.
	PeerOwesBytes bool
	// PeerWaitsForTurn is set while the peer's message is in line for memory on this side.
	PeerWaitsForTurn bool

	// HeardPeer is set if any frame has arrived.
	HeardPeer bool
	// OutOfReceives is set if this side had no receive posted, so that nothing could arrive.
	OutOfReceives bool
	// KeepaliveIsBehindData is set if the keepalive is queued behind data that is moving.
	KeepaliveIsBehindData bool
	// PingWithin, unless it is zero, brings the keepalive forward to that much silence.
	PingWithin time.Duration
}

// Verdict is what a connection must do after a tick.
type Verdict struct {
	// Expired is the limit that has run out, if any.
	Expired Expiry
	// SendKeepalive asks for a ping, because the peer has been silent.
	SendKeepalive bool
	// AskForProgress asks for a ping, because a limit is running. The answer tells of progress that
	// this side cannot see, such as the peer's READs and WRITEs.
	AskForProgress bool
	// Trim says that the connection is idle, and should give back the memory of its queues.
	Trim bool
}

// Tick adds elapsed to whichever limits are running. If several run out at once, the verdict names
// the one that says most about the cause.
func (c *Conn) Tick(elapsed time.Duration, limits Limits, seen Observation) (v Verdict) {
	sendsMoved := seen.SendsMoved || (seen.OnlyPeerSeesProgress && seen.PeerReportedProgress)
	// A message that waits in line for memory is making all the progress that it can.
	makesProgress := sendsMoved || seen.PeerWaitsForTurn

	unfinished := c.unfinished.tick(seen.PeerOwesBytes && !seen.OutOfReceives, elapsed)
	stalled := c.stalled.tick(seen.SendsBlocked && !sendsMoved && !seen.PeerReportedProgress, elapsed)
	idle := c.idle.tick(!makesProgress && !seen.MessageMoved, elapsed)
	closeIsQuiet := seen.Closing && !makesProgress
	sendsQuiet := c.sendsQuiet.tick(closeIsQuiet, elapsed)
	bothQuiet := c.bothQuiet.tick(closeIsQuiet && !seen.MessageMoved && !seen.PeerReportedProgress, elapsed)

	v.SendKeepalive = c.tickSilence(elapsed, limits.Peer, seen)
	v.AskForProgress = timeToPing(stalled, limits.Stall) ||
		timeToPing(bothQuiet, limits.Close) ||
		(seen.OnlyPeerSeesProgress && timeToPing(idle, limits.Idle))
	v.Trim = idle >= trimAfter

	switch {
	case nearlyReached(unfinished, limits.Stall):
		v.Expired = MessageUnfinished
	case nearlyReached(c.silent, limits.Peer) && c.unanswered >= pingAfter(limits.Peer):
		v.Expired = PeerSilent
	case nearlyReached(stalled, limits.Stall):
		v.Expired = SendsStalled
	case fullyReached(idle, limits.Idle) && !seen.Closing:
		v.Expired = Idle
	case nearlyReached(bothQuiet, limits.Close) || nearlyReached(sendsQuiet/longestClose, limits.Close):
		v.Expired = CloseStalled
	}
	return v
}

// tickSilence measures the peer's silence, and reports whether to send the keepalive now.
func (c *Conn) tickSilence(elapsed, limit time.Duration, seen Observation) (sendKeepalive bool) {
	if limit == 0 {
		return false
	}
	if seen.HeardPeer {
		c.silent = 0
		c.unanswered = 0
		c.sentKeepalive = false
		return false
	}
	if seen.OutOfReceives || (c.sentKeepalive && seen.KeepaliveIsBehindData) {
		// The peer had no way to be heard, so this time is not held against it.
		elapsed = 0
	}
	c.silent += elapsed
	if c.sentKeepalive {
		c.unanswered += elapsed
		return false
	}
	c.sentKeepalive = c.silent >= Shortest(pingAfter(limit), seen.PingWithin)
	return c.sentKeepalive
}

// pingAfter returns how much of a limit passes before the peer is pinged. The rest is its time to
// answer.
func pingAfter(limit time.Duration) time.Duration { return limit / 3 }

func timeToPing(waited, limit time.Duration) bool { return fullyReached(waited, pingAfter(limit)) }

// Unanswered returns how long the keepalive had gone without an answer at the last tick.
func (c *Conn) Unanswered() time.Duration { return c.unanswered }

// SendsAreStalled reports whether blocked sends made no progress between the last two ticks.
func (c *Conn) SendsAreStalled() bool { return c.stalled > 0 }
