//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

func (q *qp) Modify(attr provider.QPAttr, mask provider.QPAttrMask) error {
	if q.srq != nil {
		defer q.srq.wake() // A reset can put a receive back.
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return net.ErrClosed
	}
	if mask&provider.AttrState == 0 {
		attr.State = q.attr.State
	}
	if err := q.checkModify(attr, mask); err != nil {
		return err
	}
	switch attr.State {
	case provider.StateError:
		q.fail(nil)
	case provider.StateReset:
		q.halt(nil)
		q.reset()
	default:
		if q.ud != nil && attr.State == provider.StateRTR {
			q.ud.discard()
		}
		assign(&q.attr, attr, mask)
		q.advance()
	}
	return nil
}

func (q *qp) checkModify(attr provider.QPAttr, mask provider.QPAttrMask) error {
	required, optional, allowed := q.transition(attr.State)
	switch extra := mask &^ (provider.AttrState | required | optional); {
	case attr.State == provider.StateSQD:
		return fmt.Errorf("soft0 has no SQD state: %w", errors.ErrUnsupported)
	case !allowed:
		return invalid("a QP cannot go from state %d to state %d", q.attr.State, attr.State)
	case q.ud == nil && mask&(provider.AttrPath|provider.AttrDestQP) != 0:
		return fmt.Errorf("soft0 is an iWARP device, whose RC QPs connect only through the connection manager: %w", errors.ErrUnsupported)
	case mask&required != required:
		return invalid("the change of state lacks the attributes %#x", required&^mask)
	case mask&provider.AttrPort != 0 && attr.Port != 1:
		return invalid("soft0 has no port %d", attr.Port)
	case extra != 0:
		return invalid("the change of state does not take the attributes %#x", extra)
	}
	return nil
}

// transition says whether q may enter a state, and with which attributes.
func (q *qp) transition(to provider.QPState) (required, optional provider.QPAttrMask, allowed bool) {
	// Where a UD QP takes a qkey, an RC QP takes access rights.
	rights, rcOnly := provider.AttrAccess, ^provider.QPAttrMask(0)
	if q.ud != nil {
		rights, rcOnly = provider.AttrQKey, 0
	}
	const (
		receiving = provider.AttrPathMTU | provider.AttrRecvPSN | provider.AttrResponderResources | provider.AttrMinRNRTimer
		sending   = provider.AttrSendPSN | provider.AttrACKTimeout | provider.AttrRetryCount | provider.AttrRNRRetryCount |
			provider.AttrInitiatorDepth | provider.AttrMinRNRTimer
	)
	switch from := q.attr.State; {
	case to == provider.StateReset, to == provider.StateError:
		return 0, 0, true
	case from == provider.StateReset:
		return provider.AttrPKeyIndex | provider.AttrPort | rights, 0, to == provider.StateInit
	case from == provider.StateInit && to == provider.StateInit:
		return 0, provider.AttrPKeyIndex | provider.AttrPort | rights, true
	case from == provider.StateInit:
		return 0, provider.AttrPKeyIndex | rights | receiving&rcOnly, to == provider.StateRTR
	case from == provider.StateRTR:
		return provider.AttrSendPSN &^ rcOnly, rights | sending&rcOnly, to == provider.StateRTS
	default:
		return 0, rights | provider.AttrMinRNRTimer&rcOnly, from != provider.StateError && to == provider.StateRTS
	}
}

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
