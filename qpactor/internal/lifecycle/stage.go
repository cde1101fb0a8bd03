// Package lifecycle has the rules by which an actor opens and ends, as plain values with no lock,
// link or clock. Package qpactor tells them what has happened, and does what they answer.
//
// Life is what connections and endpoints share: the stage, the user's intent and the cause of the
// end. CM is a connection's standing with the connection manager, and chooses each step of its
// teardown.
package lifecycle

// Stage is how far an actor has got. It only rises. The comment on each stage says what the actor
// waits for there, which answers the question why its OnClose has not come yet.
type Stage uint8

const (
	// Opening waits for the handshake and for OnRequest, up to HandshakeTimeout. A dial that fails
	// passes through the later stages too, but gets no OnClose.
	Opening Stage = iota

	// Open lasts until an abort, a failure or the end of a graceful close. A graceful close waits
	// until the device has completed all that was queued. On a managed connection it also waits for
	// the peer to confirm that, and to end too. CloseTimeout bounds a close that makes no progress.
	Open

	// Stopping waits for the slow calls that the actor has out on a lane. On kernel iWARP one of
	// them can be a connect, which TCP takes about two minutes to give up.
	Stopping

	// AwaitingEstablished waits up to a second for the CM's ESTABLISHED event. Only a connection
	// that was opened by its first message, ahead of that event, passes through it.
	AwaitingEstablished

	// AwaitingAcks waits up to half a second for the acknowledgement of the last requests. Only a
	// raw connection whose peer's disconnect overtook that acknowledgement passes through it.
	AwaitingAcks

	// Disconnecting waits for one slow call, which rejects the request, disconnects, or moves the
	// QP to the error state.
	Disconnecting

	// AwaitingDisconnect waits up to a second for the CM's DISCONNECTED event. A connection that
	// already knows why it failed skips it. On InfiniBand and RoCE a raw connection's graceful close
	// waits here for up to 7 s, so that a lost disconnect is repeated. On the embedded provider a
	// graceful close waits here for up to a minute, while the peer takes the last bytes.
	AwaitingDisconnect

	// Draining waits up to 250 ms for flushed requests, and then for a lane to destroy the QP.
	Draining

	// Delivering waits, with no limit, for the handler to take the messages that had arrived. That
	// can need a free worker, the return of a callback, or a call of Resume or Close. An abort
	// drops the messages instead.
	Delivering

	// Sealed takes no more tasks or timers. It waits, with no limit, for the remaining tasks to
	// run.
	Sealed

	// Closed begins with OnClose. When that returns, the actor stops counting against any limit.
	Closed
)

var stageNames = [...]string{
	Opening:             "opening",
	Open:                "open",
	Stopping:            "stopping",
	AwaitingEstablished: "awaiting ESTABLISHED",
	AwaitingAcks:        "awaiting acknowledgements",
	Disconnecting:       "disconnecting",
	AwaitingDisconnect:  "awaiting DISCONNECTED",
	Draining:            "draining",
	Delivering:          "delivering",
	Sealed:              "sealed",
	Closed:              "closed",
}

// String names the stage.
func (s Stage) String() string { return stageNames[min(s, Closed)] }

// Intent is how an actor has been asked to end. It only rises. Any goroutine may raise it, and the
// reactor acts on it in the actor's next flush.
type Intent uint8

const (
	// Stay means that nobody has asked the actor to end.
	Stay Intent = iota
	// CloseWrite takes no more sends.
	CloseWrite
	// Close takes no more sends, and asks the peer to end too.
	Close
	// Abort sends and delivers nothing more.
	Abort
)
