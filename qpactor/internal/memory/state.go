// Package memory has the rules for regions of registered memory. [State] decides when a region may
// be used, revoked and freed. [Origin] decides how it is registered, and what that costs.
//
// The package has no lock and calls no device: qpactor.Region does both. A pooled buffer needs none
// of this, since package bufpool keeps its owner and its holds in one atomic word.
package memory

import "slices"

// State is the life of one region, whose registrations with devices have the type R. The zero value
// is an open region with no registration.
//
// A region is open until its owner closes it. Sends, operations and grants take a hold on an open
// region. A closed region is freed once its last hold has been dropped and its last registration
// has been undone. A method that returns mustFree tells its caller to try that: to revoke the
// region, and then to give up the memory if CanFree allows it.
type State[R comparable] struct {
	registrations []R
	holds         int
	closed        bool
	// revoked means that the region gets no further registration.
	revoked bool
	// promised is set from Promise until the region is revoked.
	promised bool
	freed    bool
}

// IsOpen reports whether the owner has yet to close the region.
func (s *State[R]) IsOpen() bool { return !s.closed }

// Hold keeps the region from being revoked or freed until Drop. It returns false, and takes no
// hold, if the region is closed.
func (s *State[R]) Hold() bool {
	if s.closed {
		return false
	}
	s.holds++
	return true
}

// Drop ends a hold.
func (s *State[R]) Drop() (mustFree bool) {
	s.holds--
	return s.isAbandoned()
}

// Close refuses all later holds. It may be repeated, to try again after a device has failed to
// deregister the region.
func (s *State[R]) Close() (mustFree bool) {
	s.closed = true
	return s.isAbandoned()
}

// isAbandoned reports whether both the owner and all users have finished with the region.
func (s *State[R]) isAbandoned() bool { return s.closed && s.holds == 0 }

// CanRegister reports whether the region may be registered with another device. A closed region
// may be while it is held, since its holder may be its first user on that device.
func (s *State[R]) CanRegister() bool { return !s.isAbandoned() && !s.revoked }

// Promise says that the region's holders can have it registered when they need that. From then on
// they keep it from being revoked even while it has no registration.
func (s *State[R]) Promise() { s.promised = true }

// Registrations returns the region's registrations. The slice is valid until the State changes.
func (s *State[R]) Registrations() []R { return s.registrations }

// Add records a new registration. It also takes back one that Revoke returned and that the device
// failed to deregister: its key still works, so the next Revoke must try again.
func (s *State[R]) Add(registration R) { s.registrations = append(s.registrations, registration) }

// Remove forgets a registration whose device is closing. Holds do not delay that, because the
// device's QPs are gone. If an earlier Close could not deregister from that device, the region can
// be freed now.
func (s *State[R]) Remove(registration R) (mustFree bool) {
	s.registrations = slices.DeleteFunc(s.registrations, func(other R) bool { return other == registration })
	return s.isAbandoned()
}

// Revoke takes the registrations away from the region, and returns them for the caller to
// deregister. If a holder may be using one of their keys, or has been promised one, it changes
// nothing and returns false.
func (s *State[R]) Revoke() (registrations []R, ok bool) {
	if s.holds > 0 && (len(s.registrations) > 0 || s.promised) {
		return nil, false
	}
	registrations = s.registrations
	s.registrations = nil
	s.revoked = true
	s.promised = false
	return registrations, true
}

// CanFree reports whether the region still has its memory, and nothing can touch that any more.
func (s *State[R]) CanFree() bool {
	return s.isAbandoned() && len(s.registrations) == 0 && !s.freed
}

// SetFreed records that the caller has given up the region's memory.
func (s *State[R]) SetFreed() { s.freed = true }

// IsFreed reports whether SetFreed has been called.
func (s *State[R]) IsFreed() bool { return s.freed }
