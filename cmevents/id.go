package cmevents

import (
	"errors"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// An ID's handle (see package handle) offers this module's higher layers the shortcuts that suit
// its provider. Adopter is set where QPs are slow to make, and Quick where no call is slow.
type (
	idHandle    = handle.Of[idShortcuts]
	idShortcuts = struct {
		Adopter interface{ AdoptQP(*verbs.QP) error }
		Quick   interface {
			CatchEvent()
			CaughtEvent() (Event, bool)
		}
	}
)

// ID is a listener, one end of a connection, or a member of multicast groups. All its events name
// it by the same pointer, so it can be a map key.
type ID struct {
	idHandle
	inner   provider.ID
	channel atomic.Pointer[Channel]
	// target is the destination of ResolveAddr. The provider reports no peer until the address is
	// resolved.
	target atomic.Pointer[netip.AddrPort]
	// request holds the READ depths that the peer asked for. It is nil unless the id came in a
	// connect request.
	request *depths
	// zone names the interface by which that request came, if its addresses are link-local.
	zone  string
	hasQP atomic.Bool
	dual  *dualStack
	space PortSpace
}

// Space returns the id's port space.
func (id *ID) Space() PortSpace { return id.space }

// Device returns the id's device. That is nil until the id has been bound to a device's own address
// or has resolved a destination. A listener on a wildcard never has a device.
func (id *ID) Device() *verbs.Device {
	return id.channel.Load().stack.PublicDevice(id.inner.Route().Device)
}

// Port returns the number of the id's port on its device, or 0.
func (id *ID) Port() uint8 { return id.inner.Route().Port }

// LocalAddr returns the id's own address. After a Bind to port 0, the address has the port that the
// system picked.
func (id *ID) LocalAddr() netip.AddrPort { return id.withZone(id.inner.Route().Local) }

// RemoteAddr returns the peer's address, or the zero value if there is no peer.
func (id *ID) RemoteAddr() netip.AddrPort {
	if target := id.target.Load(); target != nil {
		return *target
	}
	if remote := id.inner.Route().Remote; !remote.Addr().IsUnspecified() {
		return id.withZone(remote)
	}
	return netip.AddrPort{}
}

// String gives the id's addresses.
func (id *ID) String() string {
	text := id.space.String() + " id"
	if local := id.LocalAddr(); local.IsValid() {
		text += " at " + local.String()
	}
	if remote := id.RemoteAddr(); remote.IsValid() {
		text += " with peer " + remote.String()
	}
	return text
}

// Migrate moves the id to another channel of the same provider. Events that have not yet been
// fetched move with it.
func (id *ID) Migrate(to *Channel) error {
	if to == nil || to.stack != id.channel.Load().stack {
		return id.failed("migrate CM id", errs.Invalid("the channel is nil, or of another provider"))
	}
	if err := id.onBoth(func(inner provider.ID) error { return inner.Migrate(to.inner) }); err != nil {
		return id.failed("migrate CM id", err)
	}
	from := id.channel.Swap(to)
	// The old channel may be in the middle of fetching an event of this id. Close waits only for
	// the id's present channel, so that fetch must end here.
	from.awaitFetch()
	return nil
}

// Close destroys the id. It stops listening, rejects an unanswered request, aborts a connection and
// leaves all groups. Events that have not yet been fetched are dropped. Close fails while the id's
// QP is open.
func (id *ID) Close() error {
	err := id.inner.Close()
	id.dual.mu.Lock()
	ipv4 := id.dual.ipv4
	id.dual.mu.Unlock()
	if err == nil && ipv4 != nil {
		err = ipv4.Close()
	}
	if errors.Is(err, syscall.EBUSY) {
		err = explain("it still has a QP; close that first", err)
	}
	if err != nil {
		return id.failed("close CM id", err)
	}
	// A request that is being fetched must still find its listener, or its new id would be lost.
	id.channel.Load().awaitFetch()
	openIDs.Delete(id.inner)
	openIDs.Delete(ipv4)
	return nil
}
