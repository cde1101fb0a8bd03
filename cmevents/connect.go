package cmevents

import "github.com/rdmaloop/rdmaloop/internal/errs"

// handshakeOp names this side's part in the handshake, for an [Error].
func (id *ID) handshakeOp() string {
	if id.request != nil {
		return opAccept
	}
	return opConnect
}

// Connect starts the handshake. Call it after [EventRouteResolved], and post receives first. On a
// datagram id it looks up the listener's QP instead.
//
// [EventEstablished] follows, or an event with an error. Some devices find a failure at once, and
// then Connect returns that error and there is no event. A silent peer can take minutes to time
// out, so set your own deadline and close the id when it passes.
func (id *ID) Connect(param ConnParam) error {
	raw, err := id.connParam(&param, id.PrivateDataLimits().Connect)
	if err != nil {
		return id.failed(opConnect, err)
	}
	if err := id.inner.Connect(raw); err != nil {
		return id.failed(opConnect, withOrderHint(id.connectFailure(err), "call it once, after EventRouteResolved"))
	}
	return nil
}

// Accept agrees to the connect request that brought this id. Post receives first. On an RC id
// [EventEstablished] follows, or an event with an error.
func (id *ID) Accept(param ConnParam) error {
	if id.request == nil {
		return id.failed(opAccept, errNotARequest)
	}
	raw, err := id.connParam(&param, id.PrivateDataLimits().Accept)
	if err != nil {
		return id.failed(opAccept, err)
	}
	err = id.inner.Accept(raw)
	return id.failed(opAccept, withOrderHint(err, answerRule))
}

// Reject refuses the connect request that brought this id. Close the id afterwards.
func (id *ID) Reject(privateData []byte) error {
	const op = "reject"
	if id.request == nil {
		return id.failed(op, errNotARequest)
	}
	if err := id.checkPrivateData(privateData, id.PrivateDataLimits().Reject); err != nil {
		return id.failed(op, err)
	}
	err := id.inner.Reject(privateData)
	return id.failed(op, withOrderHint(err, answerRule))
}

const answerRule = "the request was answered already, or the peer has given up"

var errNotARequest = errs.Invalid("this id did not come in a connect request; use that event's ID, not its Listener")

// Establish completes the handshake after [EventConnectResponse]. No event follows on this side.
func (id *ID) Establish() error {
	err := id.inner.Establish()
	return id.failed("establish connection to", withOrderHint(err, "call it once, after EventConnectResponse"))
}

// NotifyEstablished tells the connection manager that a message has arrived on
// an accepted id, so that [EventEstablished] comes even if the peer's
// confirmation was lost. It succeeds if there is nothing to do.
func (id *ID) NotifyEstablished() error {
	return id.failed("confirm connection from", id.inner.NotifyEstablished())
}

// Disconnect ends the connection. Both sides must call it, and each gets [EventDisconnected] once.
// Repeating the call is harmless. To abort a handshake, close the id instead.
//
// Unless ConnParam.KeepQP was set, Disconnect flushes the QP, so first wait for the sends that
// matter.
//
// On the embedded provider (verbs.Soft), Disconnect waits until the peer has all the sends that had
// completed, so that the process can exit without losing them. It gives up waiting if the peer
// takes no bytes for 2 s.
func (id *ID) Disconnect() error {
	err := id.BeginDisconnect()
	if err == nil {
		id.inner.AwaitDelivery()
	}
	return err
}

// BeginDisconnect ends the connection, but unlike [ID.Disconnect] it does not wait for completed
// sends to reach the peer. Do not exit before [EventDisconnected] has come.
func (id *ID) BeginDisconnect() error {
	err := id.inner.Disconnect()
	return id.failed(opDisconnect, withOrderHint(err, "the id is not connected"))
}
