package fallback

import (
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// portTries is how often a listener for port 0 looks for a number that both stacks have free.
const portTries = 16

// Listen listens at address on RDMA, and then has beside listen on the other stack. If no device has
// the address, beside serves it alone: it gets the zero Listener, which is also returned.
func Listen[Listener io.Closer](address string, rdma func() (Listener, error), beside func(Listener) error) (Listener, error) {
	var none Listener
	_, port, _ := net.SplitHostPort(address) // rdma reports a malformed address.
	picksPort := port == "0" || port == ""
	for try := 1; ; try++ {
		ln, err := rdma()
		if errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EADDRINUSE) {
			return none, beside(none)
		}
		if err != nil {
			return none, err
		}
		if err = beside(ln); err == nil {
			return ln, nil
		}
		_ = ln.Close() // The other stack's failure is the one to report.
		if !picksPort || !errors.Is(err, syscall.EADDRINUSE) || try == portTries {
			return none, err
		}
	}
}

// OwnsTCPPort reports whether ln, which listens on p, is iWARP's. That is itself TCP, on the same port.
func OwnsTCPPort(p *verbs.Provider, ln *qpactor.Listener) bool {
	if device := ln.ID().Device(); device != nil {
		return isIWARP(device)
	}
	some, _ := IWARPShare(p)
	return some
}
