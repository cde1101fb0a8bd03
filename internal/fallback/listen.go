package fallback

import (
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// maxPortTries is how often a listener for port 0 looks for a number that is free on both stacks.
const maxPortTries = 16

// Listen listens at address on both stacks, and returns the RDMA listener. It calls listenRDMA
// first, and passes the result to listenOther, which should take the same port.
//
// If no device has the address, the other stack serves it alone. listenOther then gets the zero
// Listener, and Listen returns the zero Listener too.
func Listen[Listener io.Closer](
	address string, listenRDMA func() (Listener, error), listenOther func(rdma Listener) error,
) (Listener, error) {
	var none Listener
	_, port, _ := net.SplitHostPort(address) // listenRDMA reports a malformed address.
	anyPort := port == "0" || port == ""
	for try := 1; ; try++ {
		ln, err := listenRDMA()
		noDeviceHasAddress := errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EADDRINUSE)
		if noDeviceHasAddress {
			return none, listenOther(none)
		}
		if err != nil {
			return none, err
		}
		err = listenOther(ln)
		if err == nil {
			return ln, nil
		}
		_ = ln.Close() // The other stack's failure is the one to report.
		anotherPortMayDo := anyPort && errors.Is(err, syscall.EADDRINUSE)
		if !anotherPortMayDo || try == maxPortTries {
			return none, err
		}
	}
}

// OwnsTCPPort reports whether ln, a listener on p, listens on iWARP. iWARP runs over TCP, so such a
// listener also holds the TCP port of the same number.
func OwnsTCPPort(p *verbs.Provider, ln *qpactor.Listener) bool {
	if device := ln.ID().Device(); device != nil {
		return isIWARP(device)
	}
	// A listener with no device of its own listens on all devices.
	some, _ := HasIWARP(p)
	return some
}
