package provider

import "slices"

// Quirks is a set of behaviours that a device cannot be asked about.
type Quirks uint32

// The quirks. The table below gives the reason for each.
const (
	QuirkReadNeedsRemoteWrite Quirks = 1 << iota
	QuirkSendsCompleteOutOfOrder
	QuirkConnectionIsQP
	QuirkFirstFrameCanStall
	QuirkResetIsQPOperationError
	QuirkResetIsRequestError
	QuirkNoInlineWrite
	QuirkCMCallsWaitForPeer
	QuirkLosesPartialReceive
	QuirkPinsRings
	QuirkSRQFlushCrashes
	QuirkNoLastWQEEvent
	QuirkIgnoresInline
	QuirkEstablishedSwapsDepths
	QuirkEstablishedLacksDepths
	QuirkLatePostIsInvalid
	QuirkHostTCP
	QuirkBadQueueOffset
	QuirkEmptyReadNeedsSGE
	QuirkNoInlineInvalidate
	QuirkSendsNoRTR
	QuirkReadCompletesEarly
	QuirkDialNeedsProbe
	QuirkReusesKeys
	QuirkPollWritesBuffers
	QuirkEmptyReadMisanswered
	QuirkSendRingIsLimited
	QuirkResendsSlowly
	QuirkListenerCanDie
	QuirkBuffersDatagrams
)

// Has reports whether q includes all of want.
func (q Quirks) Has(want Quirks) bool { return q&want == want }

// The drivers that the rules name. DriverSoft is the embedded provider's.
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

// QuirkRule says which devices have a quirk, and why it matters.
type QuirkRule struct {
	Quirk        Quirks
	Name, Reason string
	applies      func(*DeviceInfo) bool
}

func iWARP(d *DeviceInfo) bool       { return d.Transport == TransportIWARP }
func kernelIWARP(d *DeviceInfo) bool { return iWARP(d) && d.Driver != DriverSoft }

func drivenBy(drivers ...string) func(*DeviceInfo) bool {
	return func(d *DeviceInfo) bool { return slices.Contains(drivers, d.Driver) }
}

// iWARPOn is for drivers that can also run RoCE.
func iWARPOn(drivers ...string) func(*DeviceInfo) bool {
	return func(d *DeviceInfo) bool { return iWARP(d) && slices.Contains(drivers, d.Driver) }
}

// ringsInKernel are the drivers that allocate their queues themselves.
var ringsInKernel = drivenBy(DriverSoft, DriverRXE, DriverSIW, DriverCXGB4, DriverHFI1, DriverQIB)

var quirkRules = []QuirkRule{
	{QuirkReadNeedsRemoteWrite, "read-needs-remote-write", "a READ's answer arrives as a write to its destination, so it lands in memory that only its connection uses, and is copied",
		func(d *DeviceInfo) bool { return kernelIWARP(d) && d.Driver != DriverSIW }},
	{QuirkSendsCompleteOutOfOrder, "sends-complete-out-of-order", "a later completion does not prove that an earlier request's buffer is free", iWARP},
	{QuirkConnectionIsQP, "connection-is-qp", "the QP's error state drops the connection, and the peer's disconnect flushes the QP", iWARP},
	{QuirkFirstFrameCanStall, "first-frame-can-stall", "a siw server can leave the first frame unread until more bytes come", iWARP},
	{QuirkResetIsQPOperationError, "reset-is-qp-operation-error", "siw reports a socket that the peer has reset as a local QP operation error, and then as a fatal event", iWARP},
	{QuirkResetIsRequestError, "reset-is-request-error", "a peer that vanishes during its READ is reported just as one that reads with a bad key, so the error names both", drivenBy(DriverSIW)},
	{QuirkNoInlineWrite, "no-inline-write", "cxgb4 merges a WRITE with a 16-byte SEND behind it, and then ignores its inline flag", kernelIWARP},
	{QuirkCMCallsWaitForPeer, "cm-calls-wait-for-peer", "connect, disconnect and destroy block in the kernel until the peer answers", kernelIWARP},
	{QuirkLosesPartialReceive, "loses-partial-receive", "a shared receive that was half filled when its QP failed may never complete, as on Soft-RoCE",
		func(d *DeviceInfo) bool { return !iWARP(d) }},
	{QuirkPinsRings, "pins-rings", "the rings of QPs, CQs and SRQs count against the locked-memory limit",
		func(d *DeviceInfo) bool { return d.Capabilities.Has(CapPinsMemory) && !ringsInKernel(d) }},
	{QuirkSRQFlushCrashes, "srq-flush-crashes", "before rdma-core 64 the driver can crash when it flushes a QP on an SRQ, so SRQs are not offered", drivenBy(DriverBnxtRE)},
	{QuirkNoLastWQEEvent, "no-last-wqe-event", "a failed QP never says that it has left its SRQ, so a close does not wait for that", drivenBy(DriverQEDR)},
	{QuirkIgnoresInline, "ignores-inline", "the driver grants any inline size and cannot send inline, so none is offered", drivenBy(DriverMANA)},
	{QuirkEstablishedSwapsDepths, "established-swaps-depths", "a new connection's read depths are reported in the peer's view", iWARPOn(DriverSIW, DriverIRDMA)},
	{QuirkEstablishedLacksDepths, "established-lacks-depths", "a new connection's read depths are reported as 0, so each end keeps its own", iWARPOn(DriverERDMA)},
	{QuirkLatePostIsInvalid, "late-post-is-invalid", "a request posted after the peer has closed is refused as invalid", drivenBy(DriverCXGB4)},
	{QuirkHostTCP, "host-tcp", "a closed port is reported as refused and a rejection as reset, where NICs do the reverse", drivenBy(DriverSoft, DriverSIW)},
	{QuirkBadQueueOffset, "bad-queue-offset", "the queue that is mapped at offset 0x90000 cannot be created, so a spare CQ takes that place", drivenBy(DriverSIW)},
	{QuirkEmptyReadNeedsSGE, "empty-read-needs-sge", "a READ with no SGE takes that of an earlier request, so it is given an empty one", drivenBy(DriverSIW)},
	{QuirkNoInlineInvalidate, "no-inline-invalidate", "an inline SEND with invalidate fails its QP, so it goes from a buffer", drivenBy(DriverSIW)},
	{QuirkSendsNoRTR, "sends-no-rtr", "a raw dialler's own message is the first frame, which can stall, so an empty WRITE follows one that gets no answer", drivenBy(DriverSIW)},
	{QuirkReadCompletesEarly, "read-completes-early", "a READ of several packets can succeed with bytes missing, so its result waits for a later request's", drivenBy(DriverRXE)},
	{QuirkDialNeedsProbe, "dial-needs-probe", "the kernel crashes if a dialled port answers in another protocol, so the port is tried over TCP first", drivenBy(DriverSIW)},
	{QuirkReusesKeys, "reuses-keys", "a new region can get a revoked one's key, so each that peers can reach gets a device address of its own",
		drivenBy(DriverMLX5, DriverHNS, DriverQEDR, DriverERDMA)},
	{QuirkPollWritesBuffers, "poll-writes-buffers", "polling copies a small message to its buffer with no look at the key, so a closed MR stays mapped while a queue may name it",
		drivenBy(DriverMLX5, DriverHNS)},
	{QuirkEmptyReadMisanswered, "empty-read-misanswered", "a siw peer answers an empty READ with an earlier request's bytes, so one byte is read instead", iWARP},
	{QuirkSendRingIsLimited, "send-ring-is-limited", "a send queue is limited in bytes, so one of large requests cannot have the depth that the device reports", drivenBy(DriverMLX5)},
	{QuirkResendsSlowly, "resends-slowly", "a lost last packet is resent only after half a second, so an empty WRITE follows a managed connection's last request",
		func(d *DeviceInfo) bool { return d.RoCE }},
	{QuirkListenerCanDie, "listener-can-die", "a client that hangs up before the driver has accepted it closes the listener unseen, so listeners are watched", drivenBy(DriverSIW)},
	{QuirkBuffersDatagrams, "buffers-datagrams", "a datagram waits in a socket for its receive, so a burst needs no deep receive queue", drivenBy(DriverSoft)},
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

// has tries only one quirk's rule.
func (d *DeviceInfo) has(quirk Quirks) bool {
	for i := range quirkRules {
		if rule := &quirkRules[i]; rule.Quirk == quirk {
			return rule.applies(d)
		}
	}
	return false
}
