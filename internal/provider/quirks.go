package provider

// Quirks is a set of behaviours that a device cannot be asked about.
type Quirks uint32

// The quirks. The table below gives the reason for each.
const (
	QuirkReadNeedsRemoteWrite Quirks = 1 << iota
	QuirkSendsCompleteOutOfOrder
	QuirkNoRNRTimer
	QuirkConnectionIsQP
	QuirkFirstFrameCanStall
	QuirkResetIsQPOperationError
	QuirkNoInlineWrite
	QuirkCMCallsWaitForPeer
	QuirkLosesPartialReceive
)

// Has reports whether q includes all of want.
func (q Quirks) Has(want Quirks) bool { return q&want == want }

// DriverSoft is the Driver of the embedded provider's device.
const DriverSoft = "soft"

// QuirkRule says which devices have a quirk, and why it matters.
type QuirkRule struct {
	Quirk        Quirks
	Name, Reason string
	applies      func(*DeviceInfo) bool
}

func iWARP(d *DeviceInfo) bool       { return d.Transport == TransportIWARP }
func kernelIWARP(d *DeviceInfo) bool { return iWARP(d) && d.Driver != DriverSoft }

var quirkRules = []QuirkRule{
	{QuirkReadNeedsRemoteWrite, "read-needs-remote-write", "a READ's answer arrives as a write to its destination", iWARP},
	{QuirkSendsCompleteOutOfOrder, "sends-complete-out-of-order", "a later completion does not prove that an earlier request's buffer is free", iWARP},
	{QuirkNoRNRTimer, "no-rnr-timer", "TCP holds a sender back, so there is no RNR timer to set", iWARP},
	{QuirkConnectionIsQP, "connection-is-qp", "the QP's error state drops the connection, and the peer's disconnect flushes the QP", iWARP},
	{QuirkFirstFrameCanStall, "first-frame-can-stall", "a siw server can leave the first frame unread until more bytes come", iWARP},
	{QuirkResetIsQPOperationError, "reset-is-qp-operation-error", "siw reports a socket that the peer has reset as a local QP operation error", iWARP},
	{QuirkNoInlineWrite, "no-inline-write", "cxgb4 merges a WRITE with a 16-byte SEND behind it, and then ignores its inline flag", kernelIWARP},
	{QuirkCMCallsWaitForPeer, "cm-calls-wait-for-peer", "connect, disconnect and destroy block in the kernel until the peer answers", kernelIWARP},
	{QuirkLosesPartialReceive, "loses-partial-receive", "Soft-RoCE never completes a shared receive that was half filled when its QP failed",
		func(d *DeviceInfo) bool { return !iWARP(d) }},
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
	for _, rule := range d.QuirkRules() {
		quirks |= rule.Quirk
	}
	return quirks
}
