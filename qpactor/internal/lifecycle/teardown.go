package lifecycle

// A connection's teardown asks the methods of this file in their order here: NextAction until it
// answers BeginDisconnect, then PlanDisconnect, NextAction until it answers Destroy, then
// TakeKeptQP, DisposalOfID and perhaps PlanLinger.

// QP is what the teardown needs to know of a connection's queue pair and its device. The zero
// value stands for a connection that never got a QP.
type QP struct {
	Exists bool
	// Raw is set unless the connection speaks the managed protocol.
	Raw bool
	// DisconnectsOutOfBand is set on InfiniBand and RoCE. There a disconnect takes another path
	// than the QP's packets, and so can overtake them.
	DisconnectsOutOfBand bool
	// IsTheConnection is set on iWARP. There the QP's error state drops the connection.
	IsTheConnection bool
	// BuffersInProcess is set if bytes that count as sent may still be inside this process.
	BuffersInProcess bool
	// Unacknowledged is set if all of the user's requests are posted, and the last of them has yet
	// to complete.
	Unacknowledged bool
}

// Action is what a connection that has stopped must do next.
type Action uint8

const (
	// KeepWaiting means that nothing is to be done until another event or an alarm comes.
	KeepWaiting Action = iota
	// AwaitAcks means: wait for the last requests to complete, with an alarm that disconnects.
	AwaitAcks
	// AwaitEstablished means: wait for the ESTABLISHED event, with an alarm that disconnects.
	AwaitEstablished
	// BeginDisconnect means: call PlanDisconnect, and carry out the plan.
	BeginDisconnect
	// Destroy means: destroy the QP, and dispose of the id.
	Destroy
)

// NextAction chooses the teardown's next step, and enters the stage of any wait that it begins.
// Ask it whenever something may have changed and no slow call is out.
func (cm *CM) NextAction(life *Life, qp QP) Action {
	switch life.stage {
	case Stopping:
		return cm.firstAction(life, qp)
	case AwaitingEstablished:
		if cm.state != Connecting {
			return BeginDisconnect
		}
	case AwaitingAcks:
		if !cm.lacksOnlyAcks(life, qp) {
			return BeginDisconnect
		}
	case AwaitingDisconnect:
		if cm.state >= Disconnected || life.IsAborted() {
			return Destroy
		}
	default:
	}
	return KeepWaiting
}

func (cm *CM) firstAction(life *Life, qp QP) Action {
	switch {
	case cm.lacksOnlyAcks(life, qp):
		// Answering the peer's disconnect now would flush requests that have in fact arrived.
		life.Enter(AwaitingAcks)
		return AwaitAcks
	case life.opened && cm.state == Connecting && !qp.IsTheConnection:
		// Before ESTABLISHED, a disconnect sends nothing. Forcing the event and disconnecting right
		// behind it is no cure: Linux then repeats the acceptance for a minute, and blocks the
		// destruction of the id for as long.
		life.Enter(AwaitingEstablished)
		return AwaitEstablished
	}
	return BeginDisconnect
}

// lacksOnlyAcks reports whether a raw peer has left while requests that it has probably taken are
// still unacknowledged. A managed peer confirms them in its own frames instead.
func (cm *CM) lacksOnlyAcks(life *Life, qp QP) bool {
	isHealthy := life.opened && life.cause == nil && !life.IsAborted()
	return isHealthy && cm.peerLeft && qp.Raw && qp.DisconnectsOutOfBand && qp.Unacknowledged
}

// Wait says what a step of the teardown waits for. The caller knows how long each may take.
type Wait uint8

const (
	// NoWait means that the teardown goes straight on.
	NoWait Wait = iota
	// ForHandshake waits for an answer to an abandoned handshake, which may be on its way.
	ForHandshake
	// ForPeerCM waits for the peer's CM to answer a disconnect.
	ForPeerCM
	// ForOneRepeat waits for that answer until the CM has had time to repeat a lost disconnect.
	ForOneRepeat
	// ForRepeats waits for that answer while the CM repeats the disconnect several times.
	ForRepeats
	// ForLastBytes waits until the last bytes have left this process, which must not exit before.
	ForLastBytes
)

// DisconnectPlan is the slow calls that end a connection, in their order, and the wait after them.
type DisconnectPlan struct {
	// Reject refuses the peer's request.
	Reject bool
	// Diagnose asks the QP for whatever may explain a failure, while it can still tell.
	Diagnose bool
	// FlushQP moves the QP to the error state.
	FlushQP bool
	// TellPeer sends the CM's disconnect.
	TellPeer bool
	// Then is the wait for the DISCONNECTED event, in the stage AwaitingDisconnect.
	Then Wait
}

// PlanDisconnect enters the stage Disconnecting, and says how to end the connection.
func (cm *CM) PlanDisconnect(life *Life, qp QP) DisconnectPlan {
	life.Enter(Disconnecting)
	graceful := life.endedWell
	cm.wasConnected = life.opened || cm.state == Established || cm.state == Disconnected
	cm.closedRaw = graceful && qp.Raw
	// On this side a receive completes before it is acknowledged, and that acknowledgement is a raw
	// peer's only proof that its message arrived. So the QP must be able to send the
	// acknowledgement again.
	cm.keepsQP = cm.closedRaw && qp.DisconnectsOutOfBand && cm.state == Established

	plan := DisconnectPlan{
		Reject:   cm.state == Requested,
		Diagnose: qp.Exists && cm.wasConnected && !graceful,
		Then:     cm.waitAfterDisconnect(life, qp),
	}
	switch {
	case !qp.Exists:
	case !cm.wasConnected:
		plan.FlushQP = true
	case qp.IsTheConnection && !graceful:
		// The error state drops the connection, and unlike a disconnect does not wait for the peer.
		plan.FlushQP = true
	default:
		plan.FlushQP = qp.DisconnectsOutOfBand && !cm.keepsQP
		plan.TellPeer = true
	}
	return plan
}

func (cm *CM) waitAfterDisconnect(life *Life, qp QP) Wait {
	switch {
	case life.endedWell && qp.BuffersInProcess:
		return ForLastBytes
	case cm.closedRaw && qp.DisconnectsOutOfBand:
		// Only the disconnect tells a raw peer of the end, and the process may exit after OnClose.
		return ForOneRepeat
	case life.endedWell:
		return ForPeerCM
	case life.cause == nil && cm.state == Established:
		// Nothing has said why the connection ended, and the DISCONNECTED event may.
		return ForPeerCM
	}
	return NoWait
}

// TakeKeptQP reports, once, that the QP has worked on since the disconnect. The caller must flush
// it before destroying it.
func (cm *CM) TakeKeptQP() bool {
	wasKept := cm.keepsQP
	cm.keepsQP = false
	return wasKept
}

// Disposal is what becomes of a connection's CM id once its QP is destroyed.
type Disposal uint8

const (
	// CloseID destroys the id before OnClose.
	CloseID Disposal = iota
	// CloseIDInBackground destroys the id without making OnClose wait for that.
	CloseIDInBackground
	// LingerID leaves the id with the loop, as PlanLinger says.
	LingerID
)

// DisposalOfID says what becomes of the id.
func (cm *CM) DisposalOfID(qp QP) Disposal {
	switch {
	case qp.IsTheConnection && !cm.wasConnected:
		// Kernel iWARP blocks the destruction until the handshake has timed out.
		return CloseIDInBackground
	case qp.IsTheConnection:
		return CloseID
	case cm.state == Connecting || cm.state == Established:
		// Only an id that exists repeats a disconnect request that was lost.
		return LingerID
	}
	return CloseID
}

// LingerPlan is what becomes of a lingering id.
type LingerPlan struct {
	// TellPeer sends the CM's disconnect. It is set if the handshake has finished since
	// PlanDisconnect.
	TellPeer bool
	// Wait is what the id waits for.
	Wait Wait
	// InShutdown is the most that it waits for once its loop is shutting down.
	InShutdown Wait
}

// PlanLinger says what a lingering id waits for.
func (cm *CM) PlanLinger(deviceIsGone bool) LingerPlan {
	plan := LingerPlan{TellPeer: cm.state == Established && !cm.wasConnected, InShutdown: ForPeerCM}
	if cm.closedRaw {
		// A shutdown ends the connection's own wait for a repeat, and leaves that to the id.
		plan.InShutdown = ForOneRepeat
	}
	switch {
	case cm.state >= Disconnected || deviceIsGone:
		plan.Wait = NoWait
	case cm.wasConnected || cm.state == Established:
		plan.Wait = ForRepeats
	default:
		plan.Wait = ForHandshake
	}
	return plan
}
