package cmevents

import (
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// SetTOS sets the IP type of service, or InfiniBand's traffic class. Call it
// before ResolveRoute, or on a listener before Listen. On InfiniBand and RoCE a dialler's holds
// for both sides, unless the listener has its own. The service level, and with it a VLAN's
// priority, always follows the dialler's. The siw driver ignores it.
func (id *ID) SetTOS(tos uint8) error {
	return id.failed("set TOS", id.setOption(func(inner provider.ID) error { return inner.SetTOS(tos) }))
}

// SetACKTimeout makes the QP wait 4.096 µs × 2^exponent for an acknowledgement
// before it retries. Call it before Connect or Accept. On RoCE, one that is set before ResolveRoute is also
// the acceptor's default, raised to the time that this device may take to acknowledge. iWARP ignores it.
func (id *ID) SetACKTimeout(exponent uint8) error {
	const op, most = "set ACK timeout", 31
	if exponent > most {
		return id.failed(op, &verbs.LimitError{Field: "the exponent", Value: int64(exponent), Limit: most, Of: "a QP"})
	}
	err := id.setOption(func(inner provider.ID) error { return inner.SetACKTimeout(exponent) })
	return id.failed(op, inOrder(err, "only an RC id has one"))
}

// SetReuseAddr lets ids that do not listen share a local port. Call it before Bind.
func (id *ID) SetReuseAddr(on bool) error {
	err := id.setOption(func(inner provider.ID) error { return inner.SetReuseAddr(on) })
	return id.failed("set address reuse", inOrder(err, "set it before Bind"))
}

// SetIPv6Only decides whether a listener on :: leaves out IPv4. Call it before Bind.
func (id *ID) SetIPv6Only(on bool) error {
	id.both.mu.Lock()
	defer id.both.mu.Unlock()
	err := id.inner.SetIPv6Only(on)
	if err == nil {
		id.both.v6Only = on
	}
	return id.failed("set IPv6 only", inOrder(err, "set it before Bind"))
}
