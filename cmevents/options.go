package cmevents

import (
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// SetTOS sets the IP type of service, or InfiniBand's traffic class. Call it before ResolveRoute,
// or on a listener before Listen.
//
// On InfiniBand and RoCE, the accepting side uses its listener's value if one was set, and
// otherwise the dialler's value. The service level, and with it a VLAN's priority, always follows
// the dialler's value. The siw driver ignores the setting.
func (id *ID) SetTOS(tos uint8) error {
	return id.failed("set TOS", id.setOption(func(inner provider.ID) error { return inner.SetTOS(tos) }))
}

// SetACKTimeout makes the QP wait 4.096 µs × 2^exponent for an acknowledgement before it retries.
// Call it before Connect or Accept. iWARP ignores it.
//
// On RoCE, if a dialler calls this before ResolveRoute, it also affects an acceptor that sets no
// timeout of its own. That acceptor waits for the longer of two times: the dialler's timeout, and
// the time that the dialler's device may take to acknowledge.
func (id *ID) SetACKTimeout(exponent uint8) error {
	const op = "set ACK timeout"
	const maxExponent = 31
	if err := within("the exponent", int(exponent), 0, maxExponent, "a QP"); err != nil {
		return id.failed(op, err)
	}
	err := id.setOption(func(inner provider.ID) error { return inner.SetACKTimeout(exponent) })
	return id.failed(op, withOrderHint(err, "only an RC id has one"))
}

// SetReuseAddr lets ids that do not listen share a local port. Call it before Bind.
func (id *ID) SetReuseAddr(on bool) error {
	err := id.setOption(func(inner provider.ID) error { return inner.SetReuseAddr(on) })
	return id.failed("set address reuse", withOrderHint(err, "set it before Bind"))
}

// SetIPv6Only decides whether a listener on :: takes IPv6 alone, or IPv4 too. Call it before Bind.
func (id *ID) SetIPv6Only(on bool) error {
	id.dual.mu.Lock()
	defer id.dual.mu.Unlock()
	err := id.inner.SetIPv6Only(on)
	if err == nil {
		id.dual.v6Only = on
	}
	return id.failed("set IPv6 only", withOrderHint(err, "set it before Bind"))
}
