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

// watchInterval is how often a listener looks for the sockets that its driver can lose.
const watchInterval = 500 * time.Millisecond

var errDriverClosedListener = errors.New("the siw driver has closed its socket, as it does when a TCP client hangs up before " +
	"it is accepted. The kernel may crash when this process exits, so reboot. To avoid this, keep TCP health checks off " +
	"the port, or use the embedded provider, which speaks the same wire format")

// driverSocket is a TCP socket on which a driver listens for us.
type driverSocket struct {
	device        *verbs.Device
	addr          netip.AddrPort
	interfaceName string
}

// isLost leaves out a socket that has gone with its device, which is reported in its own way. It may block.
func (s driverSocket) isLost() bool {
	if !sys.TCPPortIsFree(s.addr, s.interfaceName) {
		return false
	}
	_, err := s.device.Port(1)
	return err == nil
}

// fragileSockets lists the listener's sockets that their driver can close without a word. It may block.
func (ln *Listener) fragileSockets() []driverSocket {
	addrs := []netip.AddrPort{ln.addr}
	if ln.addr.Addr() == netip.IPv6Unspecified() && ln.family != cmevents.IPv6 {
		addrs = append(addrs, netip.AddrPortFrom(netip.IPv4Unspecified(), ln.addr.Port()))
	}
	var sockets []driverSocket
	bound := ln.ID().Device()
	devices, _ := ln.reactor.Provider.Devices() // It has just listened, so it has devices.
	for _, device := range devices {
		if bound != nil && bound != device || !ln.reactor.Queues.Traits(device).Has(provider.QuirkListenerCanDie) {
			continue
		}
		port, _ := device.Port(1) // Without an interface's name, any socket on the port counts.
		for _, addr := range addrs {
			sockets = append(sockets, driverSocket{device, addr, port.Interface})
		}
	}
	// One that cannot be seen even now cannot be watched.
	return slices.DeleteFunc(sockets, driverSocket.isLost)
}

// watchSockets ends the listener when it has lost one of its sockets. It returns when the listener has ended.
func (ln *Listener) watchSockets(sockets []driverSocket) {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	// A device that is being removed, or a fail-over, can look the same for a moment.
	const looksNeeded = 2
	for looks := 0; looks < looksNeeded; {
		select {
		case <-ln.done:
			return
		case <-ticker.C:
		}
		looks++
		if !slices.ContainsFunc(sockets, driverSocket.isLost) {
			looks = 0
		}
	}
	ln.reactor.Log.Error("a listener has died", zap.Stringer("address", ln.addr), zap.Error(errDriverClosedListener))
	ln.end(errDriverClosedListener)
}
