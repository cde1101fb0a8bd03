package qpactor

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// The siw driver can close a listener's TCP socket without raising any event (see
// provider.QuirkListenerCanDie). This file notices that, by checking whether the socket's port has
// become free, and ends the listener with an error. All of it may block.

const (
	socketCheckInterval = 500 * time.Millisecond
	// A socket must be missing in this many checks in a row. A device that is being removed, or a
	// fail-over, can look the same for a moment.
	socketMissesNeeded = 2
)

var errDriverClosedListener = errors.New("the siw driver has closed its socket, " +
	"as it does when a TCP client hangs up before it is accepted. " +
	"The kernel may crash when this process exits, so reboot. " +
	"To avoid this, keep TCP health checks off the port, " +
	"or use the embedded provider, which speaks the same wire format")

// driverSocket is a TCP socket on which a driver listens on a listener's behalf.
type driverSocket struct {
	device        *verbs.Device
	addr          netip.AddrPort
	interfaceName string
}

// isLost reports whether the socket has gone while its device is still there. The removal of a
// device has an event of its own.
func (s driverSocket) isLost() bool {
	if !sys.TCPPortIsFree(s.addr, s.interfaceName) {
		return false
	}
	_, err := s.device.Port(1)
	return err == nil
}

// socketsToWatch lists the listener's sockets on the devices that have the quirk.
func (ln *Listener) socketsToWatch() []driverSocket {
	addrs := []netip.AddrPort{ln.addr}
	takesBothFamilies := ln.addr.Addr() == netip.IPv6Unspecified() && ln.family != cmevents.IPv6
	if takesBothFamilies {
		addrs = append(addrs, netip.AddrPortFrom(netip.IPv4Unspecified(), ln.addr.Port()))
	}

	var sockets []driverSocket
	id := ln.ID()
	// The listener has just started, so the provider has devices.
	devices, _ := ln.reactor.Provider.Devices()
	for _, device := range devices {
		if !listensOn(id, device) || !ln.reactor.Queues.Traits(device).Has(provider.QuirkListenerCanDie) {
			continue
		}
		// If this fails the interface's name is empty, and any socket on the TCP port then counts.
		port, _ := device.Port(1)
		for _, addr := range addrs {
			sockets = append(sockets, driverSocket{device: device, addr: addr, interfaceName: port.Interface})
		}
	}
	// The listener has just started, so a socket that looks lost already is one that this check
	// cannot see. It is left out.
	return slices.DeleteFunc(sockets, driverSocket.isLost)
}

// watchSockets ends the listener if it loses one of its sockets. It returns when the listener has
// ended, for whatever cause.
func (ln *Listener) watchSockets(sockets []driverSocket) {
	ticker := time.NewTicker(socketCheckInterval)
	defer ticker.Stop()
	misses := 0
	for misses < socketMissesNeeded {
		select {
		case <-ln.done:
			return
		case <-ticker.C:
		}
		if slices.ContainsFunc(sockets, driverSocket.isLost) {
			misses++
		} else {
			misses = 0
		}
	}
	ln.reactor.Log.Error("a listener has died", zap.Stringer("address", ln.addr), zap.Error(errDriverClosedListener))
	ln.end(errDriverClosedListener)
}
