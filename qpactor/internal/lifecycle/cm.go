package lifecycle

// State is where a connection stands with the connection manager. It only rises.
type State uint8

const (
	// Preparing is a dialler that has its route, and is making its QP.
	Preparing State = iota
	// Requested is a peer's request that has yet to be accepted or rejected.
	Requested
	// Connecting follows the call of Connect or Accept.
	Connecting
	// Established follows the CM's event of that name.
	Established
	// Disconnected follows the CM's event of that name. The CM has nothing more to say.
	Disconnected
	// Failed follows an error, a rejection or the removal of the device.
	Failed
)

// CM is a connection's standing with the connection manager. The zero value is Preparing.
type CM struct {
	state State
	// peerLeft is set if the peer ended the connection before this side did.
	peerLeft bool
	// wasConnected is set if the peer knew of the connection when this side began to disconnect.
	wasConnected bool
	// closedRaw is set if the disconnect ends a raw connection's graceful close.
	closedRaw bool
	// keepsQP is set while the QP works on after this side's disconnect.
	keepsQP bool
}

// State returns where the connection stands.
func (cm *CM) State() State { return cm.state }

// PeerLeft reports whether the peer ended the connection before this side did.
func (cm *CM) PeerLeft() bool { return cm.peerLeft }

// Advance moves to the next state. It reports false, and changes nothing, for news that is stale.
func (cm *CM) Advance(next State) bool {
	switch {
	case next <= cm.state:
		return false
	case cm.state == Requested && next != Connecting:
		// The state stays Requested until the request is answered, since even a peer that has left
		// is owed a rejection.
		return false
	case next == Established && cm.state != Connecting:
		return false
	}
	cm.state = next
	return true
}

// NoteDisconnected takes the CM's DISCONNECTED event.
func (cm *CM) NoteDisconnected(life *Life) {
	cm.Advance(Disconnected)
	cm.peerLeft = !life.HasStopped()
}
