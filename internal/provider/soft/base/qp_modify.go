//go:build linux

package base

import (
	"errors"
	"fmt"
	"net"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// Modify changes the QP's state and the attributes in mask. It is as strict as a NIC about which
// transitions exist, and which attributes each takes.
func (q *QP) Modify(attr provider.QPAttr, mask provider.QPAttrMask) error {
	if q.srq != nil {
		defer q.srq.wake() // A reset can put a receive back.
	}
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.closed {
		return net.ErrClosed
	}
	if mask&provider.AttrState == 0 {
		attr.State = q.Attr.State
	}
	if err := q.checkModify(attr, mask); err != nil {
		return err
	}
	switch attr.State {
	case provider.StateError:
		q.MoveToError()
	case provider.StateReset:
		q.halt(nil)
		q.reset()
	default:
		if attr.State == provider.StateRTR {
			q.transport.BeginReceiving()
		}
		assign(&q.Attr, attr, mask)
		q.transport.Advance()
	}
	return nil
}

func (q *QP) checkModify(attr provider.QPAttr, mask provider.QPAttrMask) error {
	required, optional, allowed := transition(q.kind, q.Attr.State, attr.State)
	missing := required &^ mask
	extra := mask &^ (provider.AttrState | required | optional)
	namesPeer := mask&(provider.AttrPath|provider.AttrDestQP) != 0
	switch {
	case attr.State == provider.StateSQD:
		return fmt.Errorf("soft0 has no SQD state: %w", errors.ErrUnsupported)
	case !allowed:
		return errs.Invalid("a QP cannot go from state %d to state %d", q.Attr.State, attr.State)
	case q.kind == provider.RC && namesPeer:
		return fmt.Errorf("soft0 is an iWARP device, whose RC QPs connect only through the connection manager: %w",
			errors.ErrUnsupported)
	case missing != 0:
		return errs.Invalid("the change of state lacks the attributes %#x", missing)
	case mask&provider.AttrPort != 0 && attr.Port != Port:
		return CheckPort(attr.Port)
	case extra != 0:
		return errs.Invalid("the change of state does not take the attributes %#x", extra)
	}
	return nil
}

// CheckPort fails unless the device has a port of that number.
func CheckPort(number uint8) error {
	if number != Port {
		return errs.Invalid("soft0 has no port %d", number)
	}
	return nil
}

// transitionAttrs lists the attributes in which the transitions of RC and UD QPs differ.
type transitionAttrs struct {
	// rights is an RC QP's access flags, or a UD QP's qkey. It must be set on the way to INIT, and
	// may be changed by any later transition.
	rights provider.QPAttrMask
	// optionalForRTR is for the transition from INIT to RTR.
	optionalForRTR provider.QPAttrMask
	// requiredForRTS and optionalForRTS are for the transition from RTR to RTS.
	requiredForRTS, optionalForRTS provider.QPAttrMask
	// optionalInRTS is for a QP that has reached RTS before.
	optionalInRTS provider.QPAttrMask
}

var (
	rcAttrs = transitionAttrs{
		rights: provider.AttrAccess,
		optionalForRTR: provider.AttrPathMTU | provider.AttrRecvPSN | provider.AttrResponderResources |
			provider.AttrMinRNRTimer,
		optionalForRTS: provider.AttrSendPSN | provider.AttrACKTimeout | provider.AttrRetryCount |
			provider.AttrRNRRetryCount | provider.AttrInitiatorDepth | provider.AttrMinRNRTimer,
		optionalInRTS: provider.AttrMinRNRTimer,
	}
	udAttrs = transitionAttrs{rights: provider.AttrQKey, requiredForRTS: provider.AttrSendPSN}
)

// transition says whether a QP may go from one state to another, and with which attributes.
func transition(kind provider.QPType, from, to provider.QPState) (required, optional provider.QPAttrMask, ok bool) {
	attrs := rcAttrs
	if kind == provider.UD {
		attrs = udAttrs
	}
	initAttrs := provider.AttrPKeyIndex | provider.AttrPort | attrs.rights
	switch {
	case to == provider.StateReset, to == provider.StateError:
		return 0, 0, true
	case from == provider.StateReset && to == provider.StateInit:
		return initAttrs, 0, true
	case from == provider.StateInit && to == provider.StateInit:
		return 0, initAttrs, true
	case from == provider.StateInit && to == provider.StateRTR:
		return 0, provider.AttrPKeyIndex | attrs.rights | attrs.optionalForRTR, true
	case from == provider.StateRTR && to == provider.StateRTS:
		return attrs.requiredForRTS, attrs.rights | attrs.optionalForRTS, true
	case (from == provider.StateRTS || from == provider.StateSQE) && to == provider.StateRTS:
		return 0, attrs.rights | attrs.optionalInRTS, true
	}
	return 0, 0, false
}

// assign copies the state, and the attributes in mask that the device keeps.
func assign(to *provider.QPAttr, from provider.QPAttr, mask provider.QPAttrMask) {
	to.State = from.State
	assignIf(mask&provider.AttrAccess, &to.Access, from.Access)
	assignIf(mask&provider.AttrPKeyIndex, &to.PKeyIndex, from.PKeyIndex)
	assignIf(mask&provider.AttrPort, &to.Port, from.Port)
	assignIf(mask&provider.AttrQKey, &to.QKey, from.QKey)
	assignIf(mask&provider.AttrACKTimeout, &to.ACKTimeout, from.ACKTimeout)
	assignIf(mask&provider.AttrRetryCount, &to.RetryCount, from.RetryCount)
	assignIf(mask&provider.AttrRNRRetryCount, &to.RNRRetryCount, from.RNRRetryCount)
	assignIf(mask&provider.AttrMinRNRTimer, &to.MinRNRTimer, from.MinRNRTimer)
	assignIf(mask&provider.AttrRecvPSN, &to.RecvPSN, from.RecvPSN)
	assignIf(mask&provider.AttrSendPSN, &to.SendPSN, from.SendPSN)
	assignIf(mask&provider.AttrInitiatorDepth, &to.InitiatorDepth, from.InitiatorDepth)
	assignIf(mask&provider.AttrResponderResources, &to.ResponderResources, from.ResponderResources)
}

func assignIf[T any](selected provider.QPAttrMask, to *T, from T) {
	if selected != 0 {
		*to = from
	}
}
