package provider

// Quirks is a set of behaviours of a driver that no query reveals. Code above this package asks a
// device for a quirk, and never for its driver or vendor.
//
// Several comments below say how package qpactor copes. A "managed" connection there runs
// rdmaloop's own protocol, and a "raw" one sends only the user's messages.
//
// To add a quirk, add a constant here, a rule in quirk_rules.go that says which devices have it,
// and an imitation in tests/nics that shows what goes wrong without it.
type Quirks uint32

const (
	// QuirkReadNeedsRemoteWrite means that on an iWARP NIC the answer to a READ arrives as a remote
	// write, so its destination must allow those, and the request tells the peer the destination's
	// key. Each connection therefore READs into memory that only it uses, and the bytes are copied
	// from there.
	QuirkReadNeedsRemoteWrite Quirks = 1 << iota

	// QuirkSendsCompleteOutOfOrder means that on iWARP, the completion of a later request does not
	// prove that an earlier request's buffer is free. So every request that is not inline asks for
	// its own completion.
	QuirkSendsCompleteOutOfOrder

	// QuirkConnectionIsQP means that on iWARP the connection and the QP are one. Moving the QP to
	// the error state drops the connection, and the peer's disconnect flushes the QP. So an abort
	// only fails the QP, and a flush is taken as a sign that the peer has left.
	QuirkConnectionIsQP

	// QuirkFirstFrameCanStall means that a siw server can leave a connection's first frame unread
	// until more bytes come. Any iWARP device may be dialling siw, so a managed dialler that gets
	// no answer sends more bytes.
	QuirkFirstFrameCanStall

	// QuirkResetIsQPOperationError means that when the peer has reset the socket, siw reports a
	// local QP operation error, and then a fatal event. On iWARP, both are treated as the end of
	// the connection, and not as a local fault.
	QuirkResetIsQPOperationError

	// QuirkResetIsRequestError means that siw reports a peer that vanishes during its READ in the
	// same way as a peer that reads with a bad key. So the connection's error names both causes.
	QuirkResetIsRequestError

	// QuirkNoInlineWrite means that cxgb4 merges a WRITE with a 16-byte SEND that follows it, and
	// then ignores the WRITE's inline flag. So on the kernel's iWARP devices, no WRITE is posted
	// inline.
	QuirkNoInlineWrite

	// QuirkCMCallsWaitForPeer means that on the kernel's iWARP devices, connect, disconnect and
	// destroy block until the peer answers. So each such call gets a goroutine of its own, where it
	// holds up no other call.
	QuirkCMCallsWaitForPeer

	// QuirkLosesPartialReceive means that Soft-RoCE never completes an SRQ's receive that was half
	// filled when its QP failed, and any InfiniBand or RoCE device is assumed to do the same. So
	// the SRQ is given a spare buffer after each such failure.
	QuirkLosesPartialReceive

	// QuirkPinsRings means that most NICs' drivers keep the rings of QPs, CQs and SRQs in the
	// process's memory, where they count against the locked-memory limit. rings.go estimates their
	// sizes, so that they can be charged to the memory budget.
	QuirkPinsRings

	// QuirkSRQFlushCrashes means that before rdma-core 64, bnxt_re can crash when it flushes a QP
	// that is on an SRQ. So the device is reported to have no SRQs.
	QuirkSRQFlushCrashes

	// QuirkNoLastWQEEvent means that qedr never raises the event that says that a failed QP has
	// left its SRQ. So the device is reported without CapLastWQEEvent, and a close does not wait
	// for the event.
	QuirkNoLastWQEEvent

	// QuirkIgnoresInline means that mana grants any inline size, but cannot send inline. So the
	// device is reported to have an inline size of 0.
	QuirkIgnoresInline

	// QuirkEstablishedSwapsDepths means that on iWARP, siw and irdma report a new connection's READ
	// depths from the peer's point of view. The provider swaps them back.
	QuirkEstablishedSwapsDepths

	// QuirkEstablishedLacksDepths means that on iWARP, erdma reports a new connection's READ depths
	// as 0. The provider reports the depths that this side asked for instead.
	QuirkEstablishedLacksDepths

	// QuirkLatePostIsInvalid means that cxgb4 refuses with EINVAL a request that is posted after
	// the peer has closed. If the request is within the QP's limits, the provider reports ENOTCONN
	// instead.
	QuirkLatePostIsInvalid

	// QuirkHostTCP means that siw and the embedded provider run on the host's TCP sockets. They
	// report a closed port as ECONNREFUSED and a rejection as ECONNRESET, where iWARP NICs do the
	// reverse, so the errnos are decoded accordingly. On these two, listeners are tied to no
	// device, and completed sends may still be waiting in the socket.
	QuirkHostTCP

	// QuirkBadQueueOffset means that siw cannot create the queue that would be mapped at offset
	// 0x90000. So the provider first makes an unused CQ that covers that offset.
	QuirkBadQueueOffset

	// QuirkEmptyReadNeedsSGE means that on siw, a READ with no SGE uses the SGE of an earlier
	// request. So the provider gives such a READ an empty SGE.
	QuirkEmptyReadNeedsSGE

	// QuirkNoInlineInvalidate means that on siw, an inline SEND with invalidate fails its QP. So
	// the provider refuses it, and connections send such a message from a buffer.
	QuirkNoInlineInvalidate

	// QuirkShortSendUsesAddress means that siw copies a short SEND or WRITE that has one SGE from
	// the process's own address, and not from the pinned pages. So a request whose only SGE is
	// device memory gets an empty second one.
	QuirkShortSendUsesAddress

	// QuirkSendsNoRTR means that siw sends no ready-to-receive (RTR) message after it dials. A raw
	// dialler's own message is then the first frame, and can stall as QuirkFirstFrameCanStall
	// describes. So if that message gets no answer, an empty WRITE follows it.
	QuirkSendsNoRTR

	// QuirkReadCompletesEarly means that on Soft-RoCE, a READ of several packets can succeed with
	// bytes missing, and the QP fails straight afterwards. So the READ's result is held back until
	// a later request has succeeded.
	QuirkReadCompletesEarly

	// QuirkDialNeedsProbe means that siw crashes the kernel if the port that it dials answers in
	// another protocol. So the port is tried over TCP first.
	QuirkDialNeedsProbe

	// QuirkReusesKeys means that mlx5, hns, qedr and erdma can give a new MR the key of a closed
	// MR. So each MR that peers can reach gets a random device address, so that a request with the
	// closed MR's address and key falls outside the new MR.
	QuirkReusesKeys

	// QuirkPollWritesBuffers means that mlx5 and hns deliver a small message inside its completion,
	// and the poll copies it to the request's buffer without checking the key. So a closed MR stays
	// mapped while a queue may still name it.
	QuirkPollWritesBuffers

	// QuirkEmptyReadMisanswered means that a siw peer answers an empty READ with the bytes of an
	// earlier request. Any iWARP device may have such a peer, so one byte is read instead.
	QuirkEmptyReadMisanswered

	// QuirkSendRingIsLimited means that mlx5 limits a send queue in bytes, so a queue of large
	// requests cannot have the depth that the device reports. The provider probes the limit, and
	// DeviceInfo.MaxSendDepth applies it.
	QuirkSendRingIsLimited

	// QuirkResendsSlowly means that on RoCE, a lost packet that no other packet follows is resent
	// only after half a second. So an empty WRITE follows a managed connection's last request, and
	// makes the peer report the loss.
	QuirkResendsSlowly

	// QuirkListenerCanDie means that if a client hangs up before siw has accepted it, siw closes
	// the listening socket and raises no event. So a listener checks regularly that its sockets
	// exist, and ends with an error if one is gone.
	QuirkListenerCanDie

	// QuirkBuffersDatagrams means that on the embedded provider a datagram waits in a socket until
	// a receive is posted, where a NIC would drop it. So an endpoint gets a shallow receive queue,
	// which is enough for a burst.
	QuirkBuffersDatagrams

	// QuirkBuffersSends means that on the embedded provider, bytes whose send has completed may
	// still be inside this process. The provider reports DISCONNECTED only once the bytes have
	// left, so a graceful close waits longer for that event, and the program does not exit too
	// early.
	QuirkBuffersSends
)

// Has reports whether q includes all of want.
func (q Quirks) Has(want Quirks) bool { return q&want == want }

// These are the values of DeviceInfo.Driver that the code tests for. DriverSoft is the embedded
// provider, and DriverRXE is Soft-RoCE.
const (
	DriverSoft   = "soft"
	DriverRXE    = "rxe"
	DriverSIW    = "siw"
	DriverBnxtRE = "bnxt_re"
	DriverCXGB4  = "cxgb4"
	DriverERDMA  = "erdma"
	DriverHFI1   = "hfi1"
	DriverHNS    = "hns"
	DriverIRDMA  = "irdma"
	DriverMANA   = "mana"
	DriverMLX5   = "mlx5"
	DriverQEDR   = "qedr"
	DriverQIB    = "qib"
)

// QuirkRule says which devices have a quirk.
type QuirkRule struct {
	Quirk Quirks
	// Name and Reason are what users see, through verbs.Device.Quirks.
	Name, Reason string
	applies      func(*DeviceInfo) bool
}

// QuirkRules returns the rules that apply to the device.
func (d *DeviceInfo) QuirkRules() (rules []QuirkRule) {
	for _, rule := range quirkRules {
		if rule.applies(d) {
			rules = append(rules, rule)
		}
	}
	return rules
}

// Quirks returns the device's quirks. It walks the table, so keep the result.
func (d *DeviceInfo) Quirks() (quirks Quirks) {
	for i := range quirkRules {
		if rule := &quirkRules[i]; rule.applies(d) {
			quirks |= rule.Quirk
		}
	}
	return quirks
}

// has reports whether the device has one quirk, without evaluating the other rules.
func (d *DeviceInfo) has(quirk Quirks) bool {
	for i := range quirkRules {
		if rule := &quirkRules[i]; rule.Quirk == quirk {
			return rule.applies(d)
		}
	}
	return false
}
