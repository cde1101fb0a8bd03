package cmevents

import (
	"cmp"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ConnParam is what one side brings to a connection. For each number zero means
// the default, and a negative one means none. A datagram id uses only PrivateData and QP.
type ConnParam struct {
	// PrivateData goes to the peer with the handshake. [ID.PrivateDataLimits] says how much fits.
	PrivateData []byte
	// ResponderResources is how many READs and atomics this side serves at a
	// time, and InitiatorDepth how many it issues. The default is 16, or the
	// device's limit if that is less. Accept grants no more than the peer asked
	// for, and by default all of that which the device can.
	ResponderResources, InitiatorDepth int
	// RetryCount is how often both QPs resend an unanswered packet, up to 7.
	// The default is 6, since Soft-RoCE takes 7 to mean for ever. Accept ignores it.
	RetryCount int
	// RNRRetryCount is how often the peer resends a message that found no
	// receive posted here. The default is 7, which means for ever.
	RNRRetryCount int
	// MinRNRTimer is how long the peer waits before such a resend, in the code of
	// [verbs.QPAttr]: 1 is 0.01 ms, 12 is 0.64 ms and 31 is 492 ms. The id's own QP has it
	// before the peer can send. The default is the CM's 655 ms. iWARP ignores it.
	MinRNRTimer int
	// QP is for an id that has no QP of its own: a UD QP that serves many ids,
	// or an RC QP that the caller moves with [ID.QPAttr].
	QP *verbs.QP
	// KeepQP makes Disconnect leave the id's own QP working, so that it still acknowledges what has
	// arrived. Move it to the error state yourself, after [EventDisconnected]. iWARP ignores it.
	KeepQP bool
	// Tune may change what the id's own QP is about to get. Both sides see the private data of the acceptance,
	// and so can agree by it. It is called from inside Accept, and on the side that connects from inside
	// [Channel.Next] or [Channel.Wait]. It must not block, or use the channel or its ids. iWARP never calls it.
	Tune func(acceptance []byte, t *Tuning)
}

// Tuning is what the connection manager has chosen for one side's QP, in the units of [verbs.QPAttr].
type Tuning struct {
	// PathMTU comes from the dialler's interface alone on RoCE. Both sides must end up with the same.
	PathMTU                int
	ACKTimeout, RetryCount uint8
}

const (
	defaultDepth      = 16
	maxDepth          = 254 // librdmacm gives 255 a meaning of its own
	defaultRetryCount = 6
	maxRetryCount     = 7
	maxRNRTimer       = 31
)

// depths are the READs and atomics to serve and to issue.
type depths struct{ responder, initiator uint8 }

// PrivateDataLimits is how many bytes of private data each call can carry.
type PrivateDataLimits struct {
	Connect, Accept, Reject int
}

// PrivateDataLimits returns the limits of the id's port space and transport.
// Until the id has a device, they are those that hold on every device.
func (id *ID) PrivateDataLimits() PrivateDataLimits {
	if id.space.datagram() {
		return PrivateDataLimits{Connect: 180, Accept: 136, Reject: 136}
	}
	if device := id.Device(); device != nil && device.Info().Transport == verbs.TransportIWARP {
		return PrivateDataLimits{Connect: 251, Accept: 251, Reject: 251}
	}
	return PrivateDataLimits{Connect: 56, Accept: 196, Reject: 148}
}

func (id *ID) checkPrivateData(data []byte, limit int) error {
	if len(data) <= limit {
		return nil
	}
	return &verbs.LimitError{
		Field: "the length of the private data", Value: int64(len(data)), Limit: int64(limit), Of: "this call" + id.via(),
	}
}

func (id *ID) handshake() string {
	if id.request != nil {
		return "accept"
	}
	return "connect to"
}

// Connect starts to connect, after [EventRouteResolved]. Post receives first.
// On a datagram id it looks up the listener's QP instead.
//
// [EventEstablished] follows, or an event with an error. Some devices find a
// failure at once, and Connect returns the same error instead. A silent peer
// can take minutes to time out, so keep a deadline and close the id at it.
func (id *ID) Connect(param ConnParam) error {
	raw, err := id.connParam(&param, id.PrivateDataLimits().Connect)
	if err == nil {
		err = inOrder(id.connectFailure(id.inner.Connect(raw)), "call it once, after EventRouteResolved")
	}
	return id.failed("connect to", err)
}

// Accept answers the connect request that brought this id. Post receives first.
// On an RC id [EventEstablished] follows, or an event with an error.
func (id *ID) Accept(param ConnParam) error {
	if id.request == nil {
		return id.failed("accept", errNotARequest)
	}
	raw, err := id.connParam(&param, id.PrivateDataLimits().Accept)
	if err == nil {
		err = inOrder(id.inner.Accept(raw), answerRule)
	}
	return id.failed("accept", err)
}

// Reject refuses the connect request that brought this id. Close the id afterwards.
func (id *ID) Reject(privateData []byte) error {
	if id.request == nil {
		return id.failed("reject", errNotARequest)
	}
	err := id.checkPrivateData(privateData, id.PrivateDataLimits().Reject)
	if err == nil {
		err = inOrder(id.inner.Reject(privateData), answerRule)
	}
	return id.failed("reject", err)
}

const answerRule = "the request was answered already, or the peer has given up"

var errNotARequest = invalid("this id did not come in a connect request; use that event's ID, not its Listener")

func (id *ID) connParam(param *ConnParam, dataLimit int) (provider.ConnParam, error) {
	raw := provider.ConnParam{PrivateData: param.PrivateData}
	if err := id.checkPrivateData(param.PrivateData, dataLimit); err != nil {
		return raw, err
	}
	device := id.Device()
	switch qp := param.QP; {
	case device == nil:
		return raw, nil // the provider knows whether the id is closed or just early
	case qp == nil && !id.hasQP.Load() && (id.request != nil || !id.space.datagram()):
		return raw, invalid("the id has no QP; call NewQP first, or set ConnParam.QP")
	case qp == nil:
	case qp.Type() != id.qpType() || qp.PD().Device() != device:
		return raw, invalid("ConnParam.QP is %s, but the id needs a %s QP on %s", qp, id.qpType(), device)
	default:
		raw.QP, raw.SRQ = qp.Number(), qp.SRQ() != nil
	}
	if id.space.datagram() {
		return raw, nil
	}
	raw.KeepQP = param.KeepQP
	if tune := param.Tune; tune != nil {
		raw.Tune = func(acceptance []byte, t *provider.Tuning) { tune(acceptance, (*Tuning)(t)) }
	}
	info := device.Info()
	usual, most := depths{defaultDepth, defaultDepth}, depths{maxDepth, maxDepth}
	if id.request != nil {
		usual, most = *id.request, *id.request
	}
	var errs [5]error
	raw.ResponderResources, errs[0] = setting("ResponderResources", param.ResponderResources, usual.responder, info.MaxResponderResources, info.Name)
	raw.InitiatorDepth, errs[1] = setting("InitiatorDepth", param.InitiatorDepth, usual.initiator, info.MaxInitiatorDepth, info.Name)
	raw.RetryCount, errs[2] = setting("RetryCount", param.RetryCount, defaultRetryCount, maxRetryCount, "a QP")
	raw.RNRRetryCount, errs[3] = setting("RNRRetryCount", param.RNRRetryCount, maxRetryCount, maxRetryCount, "a QP")
	raw.MinRNRTimer, errs[4] = setting("MinRNRTimer", param.MinRNRTimer, 0, maxRNRTimer, "a QP")
	raw.ResponderResources, raw.InitiatorDepth = min(raw.ResponderResources, most.responder), min(raw.InitiatorDepth, most.initiator)
	return raw, cmp.Or(errs[:]...)
}

func setting(field string, value int, usual uint8, limit int, of string) (uint8, error) {
	limit = min(limit, maxDepth)
	switch {
	case value > limit:
		return 0, &verbs.LimitError{Field: "ConnParam." + field, Value: int64(value), Limit: int64(limit), Of: of}
	case value == 0:
		return min(usual, uint8(limit)), nil
	default:
		return uint8(max(value, 0)), nil
	}
}

// QPAttr returns what [verbs.QP.Modify] needs to move a QP that the id does not
// own into state: INIT, then RTR and RTS once the peer's request or response has come.
func (id *ID) QPAttr(state verbs.QPState) (verbs.QPAttr, verbs.QPAttrMask, error) {
	attr, mask, err := id.inner.QPAttr(provider.QPState(state))
	if err != nil {
		return verbs.QPAttr{}, 0, id.failed(fmt.Sprintf("get QP attributes for %s", state),
			inOrder(err, "INIT needs a device, and RTR and RTS the peer's request or response"))
	}
	return id.channel.Load().stack.PublicQPAttr(attr), verbs.QPAttrMask(mask), nil
}

// Establish completes the handshake after [EventConnectResponse]. No event follows on this side.
func (id *ID) Establish() error {
	return id.failed("establish connection to", inOrder(id.inner.Establish(), "call it once, after EventConnectResponse"))
}

// NotifyEstablished tells the connection manager that a message has arrived on
// an accepted id, so that [EventEstablished] comes even if the peer's
// confirmation was lost. It succeeds if there is nothing to do.
func (id *ID) NotifyEstablished() error {
	return id.failed("confirm connection from", id.inner.NotifyEstablished())
}

// Disconnect ends the connection and, without ConnParam.KeepQP, flushes the QP, so wait first for the sends
// that matter. Both sides must call it, and each gets [EventDisconnected] once.
// Repeating it is harmless. To abort a handshake, close the id instead.
//
// On the embedded provider it returns once the peer has what had completed, or has taken nothing for 2 s, so that the process may exit.
func (id *ID) Disconnect() error {
	err := id.BeginDisconnect()
	if err == nil {
		id.inner.AwaitDelivery()
	}
	return err
}

// BeginDisconnect is [ID.Disconnect] without that wait. Do not exit before [EventDisconnected] has come.
func (id *ID) BeginDisconnect() error {
	return id.failed("disconnect from", inOrder(id.inner.Disconnect(), "the id is not connected"))
}
