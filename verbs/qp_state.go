package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// QPState is the state of a QP. A QP goes from RESET through INIT and RTR to RTS, and from any
// state to ERROR or RESET.
type QPState uint8

const (
	// StateReset is the state of a new QP, which takes no work requests.
	StateReset QPState = iota
	// StateInit takes receives, but no packets yet.
	StateInit
	// StateRTR is ready to receive.
	StateRTR
	// StateRTS is ready to send and receive.
	StateRTS
	// StateSQD finishes the sends that have begun, and starts no more.
	StateSQD
	// StateSQE is the state of a UD QP after a failed send. Move the QP back to RTS.
	StateSQE
	// StateError completes every work request with StatusFlushed.
	StateError
)

// String names the state.
func (s QPState) String() string {
	return nameOf(s, "QPState", []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERROR"})
}

// QPAttr holds the attributes of a QP.
type QPAttr struct {
	State QPState
	// Access is what the peer may do through this QP, if the MR also allows it.
	Access    Access
	PKeyIndex uint16
	Port      uint8
	// QKey must be in every datagram that a UD QP is to receive.
	QKey uint32
	// Path leads to the peer of an RC QP.
	Path AHAttr
	// PathMTU is in bytes: 256, 512, 1024, 2048 or 4096.
	PathMTU int
	// ACKTimeout sets the wait for an acknowledgement to 4.096 µs × 2ⁿ, where n is at most 31. Zero
	// waits for ever.
	ACKTimeout uint8
	// RetryCount is how many times an unanswered packet is sent again, up to 7.
	RetryCount uint8
	// RNRRetryCount is how many times a message that found no receive is sent again. 7 means for
	// ever.
	RNRRetryCount uint8
	// MinRNRTimer encodes how long the peer waits before it resends a message that found no receive
	// here: 1 is 0.01 ms, 12 is 0.64 ms, 31 is 492 ms, and 0 is 655 ms.
	MinRNRTimer uint8
	// RecvPSN must equal the peer's SendPSN. Both have 24 bits.
	RecvPSN, SendPSN uint32
	// InitiatorDepth is how many READs and atomics this QP issues at a time.
	InitiatorDepth uint8
	// ResponderResources is how many READs and atomics this QP serves at a time.
	ResponderResources uint8
	// DestQP is the number of the peer's QP.
	DestQP uint32
}

// QPAttrMask selects fields of a [QPAttr].
type QPAttrMask uint32

// Each constant selects the field of [QPAttr] that it is named after.
const (
	AttrState              QPAttrMask = 1 << 0
	AttrAccess             QPAttrMask = 1 << 3
	AttrPKeyIndex          QPAttrMask = 1 << 4
	AttrPort               QPAttrMask = 1 << 5
	AttrQKey               QPAttrMask = 1 << 6
	AttrPath               QPAttrMask = 1 << 7
	AttrPathMTU            QPAttrMask = 1 << 8
	AttrACKTimeout         QPAttrMask = 1 << 9
	AttrRetryCount         QPAttrMask = 1 << 10
	AttrRNRRetryCount      QPAttrMask = 1 << 11
	AttrRecvPSN            QPAttrMask = 1 << 12
	AttrInitiatorDepth     QPAttrMask = 1 << 13
	AttrMinRNRTimer        QPAttrMask = 1 << 15
	AttrSendPSN            QPAttrMask = 1 << 16
	AttrResponderResources QPAttrMask = 1 << 17
	AttrDestQP             QPAttrMask = 1 << 20
)

// String lists the attributes.
func (m QPAttrMask) String() string {
	return namesOf(m, []string{
		0: "State", 3: "Access", "PKeyIndex", "Port", "QKey", "Path", "PathMTU", "ACKTimeout", "RetryCount",
		"RNRRetryCount", "RecvPSN", "InitiatorDepth", 15: "MinRNRTimer", "SendPSN", "ResponderResources", 20: "DestQP",
	})
}

// Modify sets the attributes that mask selects. Besides [AttrState], each step
// towards RTS requires these:
//
//	         RC                                   UD
//	INIT     PKeyIndex, Port, Access              PKeyIndex, Port, QKey
//	RTR      Path, PathMTU, DestQP, RecvPSN,
//	         ResponderResources, MinRNRTimer
//	RTS      SendPSN, ACKTimeout, RetryCount,     SendPSN
//	         RNRRetryCount, InitiatorDepth
//
// Connecting an RC QP in this way needs [CapManualConnect]. If a step fails, the error names both
// states, and the attributes that are missing or not allowed.
func (qp *QP) Modify(attr QPAttr, mask QPAttrMask) error {
	if err := attr.check(mask, &qp.pd.device.info); err != nil {
		return failed("modify "+qp.String(), err)
	}
	if err := qp.raw().Modify(attr.raw(), provider.QPAttrMask(mask)); err != nil {
		return qp.explainModify(attr.State, mask, err)
	}
	return nil
}

// Query returns the QP's present attributes. Those that the transport lacks are zero.
func (qp *QP) Query() (QPAttr, error) {
	attr, err := qp.raw().Query()
	if err != nil {
		return QPAttr{}, failed("query "+qp.String(), err)
	}
	return publicQPAttr(attr), nil
}

func (a *QPAttr) check(mask QPAttrMask, info *DeviceInfo) error {
	const (
		maxTimerCode = 31
		maxRetries   = 7
		maxQPNumber  = 1<<24 - 1
	)
	// field checks the range of an attribute, if the mask selects it.
	field := func(selector QPAttrMask, value, least, most int, of string) error {
		if mask&selector == 0 {
			return nil
		}
		return within("QPAttr."+selector.String(), value, least, most, of)
	}
	if mask&AttrPathMTU != 0 && !slices.Contains([]int{256, 512, 1024, 2048, 4096}, a.PathMTU) {
		return errs.Invalid("QPAttr.PathMTU is %d; use 256, 512, 1024, 2048 or 4096", a.PathMTU)
	}
	return cmp.Or(
		field(AttrState, int(a.State), 0, int(StateError), "a QP"),
		field(AttrPort, int(a.Port), 1, info.Ports, info.Name),
		field(AttrACKTimeout, int(a.ACKTimeout), 0, maxTimerCode, "a QP"),
		field(AttrRetryCount, int(a.RetryCount), 0, maxRetries, "a QP"),
		field(AttrRNRRetryCount, int(a.RNRRetryCount), 0, maxRetries, "a QP"),
		field(AttrMinRNRTimer, int(a.MinRNRTimer), 0, maxTimerCode, "a QP"),
		field(AttrDestQP, int(a.DestQP), 0, maxQPNumber, "a QP"),
		field(AttrInitiatorDepth, int(a.InitiatorDepth), 0, info.MaxInitiatorDepth, info.Name),
		field(AttrResponderResources, int(a.ResponderResources), 0, info.MaxResponderResources, info.Name),
	)
}

// explainModify works out why the provider refused a Modify, since drivers give only an errno.
func (qp *QP) explainModify(to QPState, mask QPAttrMask, err error) error {
	now, queryErr := qp.raw().Query()
	if queryErr != nil {
		return failed("modify "+qp.String(), err)
	}
	from := QPState(now.State)
	if mask&AttrState == 0 {
		to = from
	}
	op := fmt.Sprintf("move %s from %s to %s", qp, from, to)
	required, optional, legal := transition(qp.kind, from, to)
	missing := required &^ mask
	extra := mask &^ (required | optional | AttrState)
	manual := qp.kind == RC && from == StateInit && to == StateRTR
	switch {
	case manual && !qp.pd.device.info.Capabilities.Has(CapManualConnect):
		return failed(op, qp.pd.device.need(CapManualConnect, "connecting a QP by hand; use package cmevents"))
	case !legal:
		return errs.Worded(err, "%s: there is no such step; "+
			"a QP goes RESET, INIT, RTR, RTS, and from anywhere to ERROR or RESET", op)
	case missing != 0 && extra != 0:
		return errs.Worded(err, "%s: the mask lacks %s, and must not have %s", op, missing, extra)
	case missing != 0:
		return errs.Worded(err, "%s: the mask lacks %s", op, missing)
	case extra != 0:
		return errs.Worded(err, "%s: the mask must not have %s", op, extra)
	case mask&AttrPath != 0 && !errors.Is(err, syscall.ENOMEM):
		return fmt.Errorf("%s: %w; %s", op, err, pathAdvice)
	}
	return failed(op, err)
}

// transition returns the attributes that a change of state requires and allows, from InfiniBand's
// table. It also reports whether the change is legal at all.
func transition(kind QPType, from, to QPState) (required, optional QPAttrMask, legal bool) {
	pick := func(rc, ud QPAttrMask) QPAttrMask {
		if kind == UD {
			return ud
		}
		return rc
	}
	rights := pick(AttrAccess, AttrQKey)
	running := pick(AttrAccess|AttrMinRNRTimer, AttrQKey)
	const sending = AttrACKTimeout | AttrRetryCount | AttrRNRRetryCount | AttrInitiatorDepth
	switch [2]QPState{from, to} {
	case [2]QPState{StateReset, StateInit}:
		return AttrPKeyIndex | AttrPort | rights, 0, true
	case [2]QPState{StateInit, StateInit}:
		return 0, AttrPKeyIndex | AttrPort | rights, true
	case [2]QPState{StateInit, StateRTR}:
		const receiving = AttrPath | AttrPathMTU | AttrDestQP | AttrRecvPSN | AttrResponderResources | AttrMinRNRTimer
		return pick(receiving, 0), AttrPKeyIndex | rights, true
	case [2]QPState{StateRTR, StateRTS}:
		return AttrSendPSN | pick(sending, 0), running, true
	case [2]QPState{StateRTS, StateRTS}, [2]QPState{StateSQD, StateRTS}, [2]QPState{StateSQE, StateRTS}:
		return 0, running, true
	case [2]QPState{StateRTS, StateSQD}:
		return 0, 0, true
	case [2]QPState{StateSQD, StateSQD}:
		return 0, running | AttrPKeyIndex | pick(sending|AttrPort|AttrPath|AttrResponderResources, 0), true
	}
	return 0, 0, to == StateReset || to == StateError
}

func (a *QPAttr) raw() provider.QPAttr {
	return provider.QPAttr{
		State: provider.QPState(a.State), Access: provider.Access(a.Access), Path: a.Path.raw(),
		PKeyIndex: a.PKeyIndex, Port: a.Port, QKey: a.QKey, PathMTU: a.PathMTU,
		ACKTimeout: a.ACKTimeout, RetryCount: a.RetryCount, RNRRetryCount: a.RNRRetryCount, MinRNRTimer: a.MinRNRTimer,
		RecvPSN: a.RecvPSN, SendPSN: a.SendPSN, DestQP: a.DestQP,
		InitiatorDepth: a.InitiatorDepth, ResponderResources: a.ResponderResources,
	}
}

func publicQPAttr(a provider.QPAttr) QPAttr {
	return QPAttr{
		State: QPState(a.State), Access: Access(a.Access), Path: publicAHAttr(a.Path),
		PKeyIndex: a.PKeyIndex, Port: a.Port, QKey: a.QKey, PathMTU: a.PathMTU,
		ACKTimeout: a.ACKTimeout, RetryCount: a.RetryCount, RNRRetryCount: a.RNRRetryCount, MinRNRTimer: a.MinRNRTimer,
		RecvPSN: a.RecvPSN, SendPSN: a.SendPSN, DestQP: a.DestQP,
		InitiatorDepth: a.InitiatorDepth, ResponderResources: a.ResponderResources,
	}
}
