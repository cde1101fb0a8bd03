package cmevents

import (
	"cmp"
	"math"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ConnParam holds one side's settings for a connection. For each number, zero means the default and
// a negative value means none. A datagram id uses only PrivateData and QP.
type ConnParam struct {
	// PrivateData goes to the peer with the handshake. [ID.PrivateDataLimits] says how much fits.
	PrivateData []byte
	// ResponderResources is how many READs and atomics this side serves at a time, and
	// InitiatorDepth is how many it issues. A value above the device's limit is an error.
	//
	//   - For Connect, the default is 16, or the device's limit if that is less.
	//   - For Accept, the default is what the peer asked for, or the device's limit if that is
	//     less. A value above what the peer asked for is lowered to that.
	ResponderResources, InitiatorDepth int
	// RetryCount is how many times both QPs resend an unanswered packet, up to 7. The default is 6,
	// because Soft-RoCE takes 7 to mean for ever. Accept ignores it.
	RetryCount int
	// RNRRetryCount is how many times the peer resends a message that found no receive posted here.
	// The default is 7, which means for ever.
	RNRRetryCount int
	// MinRNRTimer is how long the peer waits before it resends such a message, encoded as in
	// [verbs.QPAttr]: 1 is 0.01 ms, 12 is 0.64 ms and 31 is 492 ms. It is set on the id's own QP
	// before the peer can send. The default is 655 ms, as in the connection manager. iWARP ignores
	// it.
	MinRNRTimer int
	// QP is the QP to use if the id has none of its own. It is either a UD QP that serves many ids,
	// or an RC QP that the caller moves through its states with [ID.QPAttr].
	QP *verbs.QP
	// KeepQP makes Disconnect leave the id's own QP working, so that it still acknowledges what has
	// arrived. Move the QP to the error state yourself, after [EventDisconnected]. iWARP ignores
	// KeepQP.
	KeepQP bool
	// Tune, if set, may change the attributes that the id's own QP is about to get. On both sides,
	// acceptance is the private data that was passed to Accept, so the two sides can use it to
	// agree on values.
	//
	// On the side that accepts, Tune runs inside Accept. On the side that connects, it runs inside
	// [Channel.Next] or [Channel.Wait]. It must not block, or use the channel or its ids. iWARP
	// never calls it.
	Tune func(acceptance []byte, t *Tuning)
}

// Tuning holds the attributes that the connection manager has chosen for one side's QP, in the
// units of [verbs.QPAttr]. ConnParam.Tune may change them.
type Tuning struct {
	// PathMTU must end up the same on both sides. On RoCE the connection manager takes it from the
	// dialler's interface alone.
	PathMTU                int
	ACKTimeout, RetryCount uint8
}

const (
	defaultDepth      = 16
	maxDepth          = 254 // To librdmacm, 255 means "the device's limit".
	defaultRetryCount = 6
	maxRetryCount     = 7
	maxRNRTimer       = 31
)

// depths are how many READs and atomics one side serves, and how many it issues, at a time.
type depths struct{ responder, initiator uint8 }

// PrivateDataLimits is how many bytes of private data each call can carry.
type PrivateDataLimits struct {
	Connect, Accept, Reject int
}

// PrivateDataLimits returns the limits of the id's port space and transport. Until the id has a
// device, it returns the smallest limits of any transport.
func (id *ID) PrivateDataLimits() PrivateDataLimits {
	if id.space.isDatagram() {
		return PrivateDataLimits{Connect: 180, Accept: 136, Reject: 136}
	}
	if device := id.Device(); device != nil && device.Info().Transport == verbs.TransportIWARP {
		return PrivateDataLimits{Connect: 251, Accept: 251, Reject: 251}
	}
	return PrivateDataLimits{Connect: 56, Accept: 196, Reject: 148}
}

func (id *ID) checkPrivateData(data []byte, limit int) error {
	if len(data) <= limit {
		return nil // This spares most calls the look-up of the device's name.
	}
	return within("the length of the private data", len(data), 0, limit, "this call"+id.onDevice())
}

// connParam checks param, and returns it in the provider's form with the defaults filled in.
func (id *ID) connParam(param *ConnParam, dataLimit int) (provider.ConnParam, error) {
	raw := provider.ConnParam{PrivateData: param.PrivateData}
	if err := id.checkPrivateData(param.PrivateData, dataLimit); err != nil {
		return raw, err
	}
	device := id.Device()
	if device == nil {
		// The id is closed, or the call is too early. The provider's error will say which.
		return raw, nil
	}
	if err := id.checkConnQP(param.QP, device); err != nil {
		return raw, err
	}
	if param.QP != nil {
		raw.QP = param.QP.Number()
		raw.SRQ = param.QP.SRQ() != nil
	}
	if id.space.isDatagram() {
		return raw, nil
	}
	err := id.fillRCParam(&raw, param, device)
	return raw, err
}

// checkConnQP checks ConnParam.QP, or if that is nil, that the id has the QP that it needs.
func (id *ID) checkConnQP(qp *verbs.QP, device *verbs.Device) error {
	if qp == nil {
		// Looking up a datagram listener is the only handshake that needs no QP.
		isLookup := id.space.isDatagram() && id.request == nil
		if !isLookup && !id.hasQP.Load() {
			return errs.Invalid("the id has no QP; call NewQP first, or set ConnParam.QP")
		}
		return nil
	}
	if qp.Type() != id.qpType() || qp.PD().Device() != device {
		return errs.Invalid("ConnParam.QP is %s, but the id needs a %s QP on %s", qp, id.qpType(), device)
	}
	return nil
}

// fillRCParam checks and translates the fields of param that only an RC id uses.
func (id *ID) fillRCParam(raw *provider.ConnParam, param *ConnParam, device *verbs.Device) error {
	info := device.Info()
	maxResponder := min(info.MaxResponderResources, maxDepth)
	maxInitiator := min(info.MaxInitiatorDepth, maxDepth)
	if err := cmp.Or(
		within("ConnParam.ResponderResources", param.ResponderResources, math.MinInt, maxResponder, info.Name),
		within("ConnParam.InitiatorDepth", param.InitiatorDepth, math.MinInt, maxInitiator, info.Name),
		within("ConnParam.RetryCount", param.RetryCount, math.MinInt, maxRetryCount, "a QP"),
		within("ConnParam.RNRRetryCount", param.RNRRetryCount, math.MinInt, maxRetryCount, "a QP"),
		within("ConnParam.MinRNRTimer", param.MinRNRTimer, math.MinInt, maxRNRTimer, "a QP"),
	); err != nil {
		return err
	}

	defaults := depths{responder: defaultDepth, initiator: defaultDepth}
	most := depths{responder: uint8(maxResponder), initiator: uint8(maxInitiator)}
	if id.request != nil {
		// An acceptor grants what the peer asked for by default, and never more.
		defaults = *id.request
		most.responder = min(most.responder, id.request.responder)
		most.initiator = min(most.initiator, id.request.initiator)
	}
	raw.ResponderResources = min(orDefault(param.ResponderResources, defaults.responder), most.responder)
	raw.InitiatorDepth = min(orDefault(param.InitiatorDepth, defaults.initiator), most.initiator)
	raw.RetryCount = orDefault(param.RetryCount, defaultRetryCount)
	raw.RNRRetryCount = orDefault(param.RNRRetryCount, maxRetryCount)
	raw.MinRNRTimer = orDefault(param.MinRNRTimer, 0)
	raw.KeepQP = param.KeepQP
	if tune := param.Tune; tune != nil {
		raw.Tune = func(acceptance []byte, t *provider.Tuning) { tune(acceptance, (*Tuning)(t)) }
	}
	return nil
}

// orDefault reads a number of a ConnParam, where zero means the default and a negative value means
// none.
func orDefault(value int, byDefault uint8) uint8 {
	if value == 0 {
		return byDefault
	}
	return uint8(max(value, 0))
}

// within returns a *verbs.LimitError unless value lies from least to most.
func within(field string, value, least, most int, of string) error {
	return errs.WithinAs[verbs.LimitError](field, value, least, most, of)
}
