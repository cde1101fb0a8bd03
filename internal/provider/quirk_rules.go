package provider

import "slices"

// quirkRules says which devices have each quirk. quirks.go explains the quirks.
var quirkRules = []QuirkRule{
	{
		Quirk: QuirkReadNeedsRemoteWrite,
		Name:  "read-needs-remote-write",
		Reason: "a READ's answer arrives as a write to its destination, so it lands in memory that only its " +
			"connection uses, and is copied",
		applies: iWARPNIC,
	},
	{
		Quirk:   QuirkSendsCompleteOutOfOrder,
		Name:    "sends-complete-out-of-order",
		Reason:  "a later completion does not prove that an earlier request's buffer is free",
		applies: iWARP,
	},
	{
		Quirk:   QuirkConnectionIsQP,
		Name:    "connection-is-qp",
		Reason:  "the QP's error state drops the connection, and the peer's disconnect flushes the QP",
		applies: iWARP,
	},
	{
		Quirk:   QuirkFirstFrameCanStall,
		Name:    "first-frame-can-stall",
		Reason:  "a siw server can leave the first frame unread until more bytes come",
		applies: iWARP,
	},
	{
		Quirk: QuirkResetIsQPOperationError,
		Name:  "reset-is-qp-operation-error",
		Reason: "siw reports a socket that the peer has reset as a local QP operation error, and then as a " +
			"fatal event",
		applies: iWARP,
	},
	{
		Quirk: QuirkResetIsRequestError,
		Name:  "reset-is-request-error",
		Reason: "a peer that vanishes during its READ is reported just as one that reads with a bad key, so " +
			"the error names both",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk:   QuirkNoInlineWrite,
		Name:    "no-inline-write",
		Reason:  "cxgb4 merges a WRITE with a 16-byte SEND behind it, and then ignores its inline flag",
		applies: kernelIWARP,
	},
	{
		Quirk:   QuirkCMCallsWaitForPeer,
		Name:    "cm-calls-wait-for-peer",
		Reason:  "connect, disconnect and destroy block in the kernel until the peer answers",
		applies: kernelIWARP,
	},
	{
		Quirk:   QuirkLosesPartialReceive,
		Name:    "loses-partial-receive",
		Reason:  "a shared receive that was half filled when its QP failed may never complete, as on Soft-RoCE",
		applies: notIWARP,
	},
	{
		Quirk:   QuirkPinsRings,
		Name:    "pins-rings",
		Reason:  "the rings of QPs, CQs and SRQs count against the locked-memory limit",
		applies: pinsRings,
	},
	{
		Quirk:   QuirkSRQFlushCrashes,
		Name:    "srq-flush-crashes",
		Reason:  "before rdma-core 64 the driver can crash when it flushes a QP on an SRQ, so SRQs are not offered",
		applies: drivenBy(DriverBnxtRE),
	},
	{
		Quirk:   QuirkNoLastWQEEvent,
		Name:    "no-last-wqe-event",
		Reason:  "a failed QP never says that it has left its SRQ, so a close does not wait for that",
		applies: drivenBy(DriverQEDR),
	},
	{
		Quirk:   QuirkIgnoresInline,
		Name:    "ignores-inline",
		Reason:  "the driver grants any inline size and cannot send inline, so none is offered",
		applies: drivenBy(DriverMANA),
	},
	{
		Quirk:   QuirkEstablishedSwapsDepths,
		Name:    "established-swaps-depths",
		Reason:  "a new connection's read depths are reported in the peer's view",
		applies: iWARPOn(DriverSIW, DriverIRDMA),
	},
	{
		Quirk:   QuirkEstablishedLacksDepths,
		Name:    "established-lacks-depths",
		Reason:  "a new connection's read depths are reported as 0, so each end keeps its own",
		applies: iWARPOn(DriverERDMA),
	},
	{
		Quirk:   QuirkLatePostIsInvalid,
		Name:    "late-post-is-invalid",
		Reason:  "a request posted after the peer has closed is refused as invalid",
		applies: drivenBy(DriverCXGB4),
	},
	{
		Quirk:   QuirkHostTCP,
		Name:    "host-tcp",
		Reason:  "a closed port is reported as refused and a rejection as reset, where NICs do the reverse",
		applies: drivenBy(DriverSoft, DriverSIW),
	},
	{
		Quirk:   QuirkBadQueueOffset,
		Name:    "bad-queue-offset",
		Reason:  "the queue that is mapped at offset 0x90000 cannot be created, so a spare CQ takes that place",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk:   QuirkEmptyReadNeedsSGE,
		Name:    "empty-read-needs-sge",
		Reason:  "a READ with no SGE takes that of an earlier request, so it is given an empty one",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk:   QuirkShortSendUsesAddress,
		Name:    "short-send-uses-address",
		Reason:  "the CPU copies a short request that has one SGE, so one of device memory is given a second",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk:   QuirkNoInlineInvalidate,
		Name:    "no-inline-invalidate",
		Reason:  "an inline SEND with invalidate fails its QP, so it goes from a buffer",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk: QuirkSendsNoRTR,
		Name:  "sends-no-rtr",
		Reason: "a raw dialler's own message is the first frame, which can stall, so an empty WRITE follows " +
			"one that gets no answer",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk:   QuirkReadCompletesEarly,
		Name:    "read-completes-early",
		Reason:  "a READ of several packets can succeed with bytes missing, so its result waits for a later request's",
		applies: drivenBy(DriverRXE),
	},
	{
		Quirk: QuirkDialNeedsProbe,
		Name:  "dial-needs-probe",
		Reason: "the kernel crashes if a dialled port answers in another protocol, so the port is tried " +
			"over TCP first",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk: QuirkReusesKeys,
		Name:  "reuses-keys",
		Reason: "a new region can get a revoked one's key, so each that peers can reach gets a device " +
			"address of its own",
		applies: drivenBy(DriverMLX5, DriverHNS, DriverQEDR, DriverERDMA),
	},
	{
		Quirk: QuirkPollWritesBuffers,
		Name:  "poll-writes-buffers",
		Reason: "polling copies a small message to its buffer with no look at the key, so a closed MR stays " +
			"mapped while a queue may name it",
		applies: drivenBy(DriverMLX5, DriverHNS),
	},
	{
		Quirk:   QuirkEmptyReadMisanswered,
		Name:    "empty-read-misanswered",
		Reason:  "a siw peer answers an empty READ with an earlier request's bytes, so one byte is read instead",
		applies: iWARP,
	},
	{
		Quirk: QuirkSendRingIsLimited,
		Name:  "send-ring-is-limited",
		Reason: "a send queue is limited in bytes, so one of large requests cannot have the depth that the " +
			"device reports",
		applies: drivenBy(DriverMLX5),
	},
	{
		Quirk: QuirkResendsSlowly,
		Name:  "resends-slowly",
		Reason: "a lost last packet is resent only after half a second, so an empty WRITE follows a managed " +
			"connection's last request",
		applies: roCE,
	},
	{
		Quirk: QuirkListenerCanDie,
		Name:  "listener-can-die",
		Reason: "a client that hangs up before the driver has accepted it closes the listener unseen, so " +
			"listeners are watched",
		applies: drivenBy(DriverSIW),
	},
	{
		Quirk:   QuirkBuffersDatagrams,
		Name:    "buffers-datagrams",
		Reason:  "a datagram waits in a socket for its receive, so a burst needs no deep receive queue",
		applies: drivenBy(DriverSoft),
	},
	{
		Quirk:   QuirkBuffersSends,
		Name:    "buffers-sends",
		Reason:  "a completed send's bytes may still be in this process, so a close waits until they have left",
		applies: drivenBy(DriverSoft),
	},
}

func iWARP(d *DeviceInfo) bool       { return d.Transport == TransportIWARP }
func notIWARP(d *DeviceInfo) bool    { return !iWARP(d) }
func kernelIWARP(d *DeviceInfo) bool { return iWARP(d) && d.Driver != DriverSoft }
func iWARPNIC(d *DeviceInfo) bool    { return kernelIWARP(d) && d.Driver != DriverSIW }
func roCE(d *DeviceInfo) bool        { return d.RoCE }

func drivenBy(drivers ...string) func(*DeviceInfo) bool {
	return func(d *DeviceInfo) bool { return slices.Contains(drivers, d.Driver) }
}

// iWARPOn selects the iWARP devices of the given drivers, some of which can also run RoCE.
func iWARPOn(drivers ...string) func(*DeviceInfo) bool {
	return func(d *DeviceInfo) bool { return iWARP(d) && slices.Contains(drivers, d.Driver) }
}

// ringsInKernel selects the drivers that allocate their queues themselves.
var ringsInKernel = drivenBy(DriverSoft, DriverRXE, DriverSIW, DriverCXGB4, DriverHFI1, DriverQIB)

func pinsRings(d *DeviceInfo) bool { return d.Capabilities.Has(CapPinsMemory) && !ringsInKernel(d) }
