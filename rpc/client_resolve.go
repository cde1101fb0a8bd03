package rpc

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// refreshWait is how long a dial waits for a look-up when it has addresses from an earlier one.
const refreshWait = 250 * time.Millisecond

// serverName is one of a client's addresses, and the IP addresses behind it. Only the goroutine that dials uses it.
type serverName struct {
	address string
	// known is the last good answer. Dials begin with preferred, or else just after passed.
	known             []netip.AddrPort
	preferred, passed netip.AddrPort
	// lookup brings the answer to a question that is still open. It outlasts a dial that cannot wait for it.
	lookup chan lookupAnswer
}

type lookupAnswer struct {
	addrs []netip.AddrPort
	err   error
}

// resolve returns the IP addresses in the order in which to dial them. It fails only if it has never had any.
func (n *serverName) resolve(ctx context.Context, config *qpactor.Config) ([]netip.AddrPort, error) {
	if len(n.lookup) > 0 {
		// An answer that came late may be old by now, so it only stands by while the name is asked for again.
		_ = n.take(<-n.lookup)
	}
	if n.lookup == nil {
		answer := make(chan lookupAnswer, 1)
		n.lookup = answer
		go func() {
			addrs, err := cmevents.ResolveAll(ctx, config.Family, n.address)
			answer <- lookupAnswer{addrs, err}
		}()
	}
	var tooLate <-chan time.Time
	if len(n.known) > 0 {
		tooLate = time.After(refreshWait)
	} else if config.HandshakeTimeout > 0 {
		tooLate = time.After(config.HandshakeTimeout)
	}
	var err error
	select {
	case answer := <-n.lookup:
		err = n.take(answer)
	case <-tooLate:
		err = fmt.Errorf("resolve %q: no answer from DNS within Conn.HandshakeTimeout: %w", n.address, os.ErrDeadlineExceeded)
	}
	if len(n.known) == 0 {
		return nil, &qpactor.Error{Op: "dial", Err: err}
	}
	first := slices.Index(n.known, n.preferred)
	if first < 0 {
		first = slices.Index(n.known, n.passed) + 1
	}
	return slices.Concat(n.known[first:], n.known[:first]), nil
}

// take closes the open question, and returns its error.
func (n *serverName) take(answer lookupAnswer) error {
	n.lookup = nil
	if answer.err == nil {
		n.known = answer.addrs
	}
	return answer.err
}

// tried has later dials begin with addr if its server was of use, and otherwise with the next.
func (n *serverName) tried(addr netip.AddrPort, served bool) {
	n.preferred, n.passed = netip.AddrPort{}, addr
	if served {
		n.preferred = addr
	}
}

// awaitLookup waits for an open question to end, as it does with its context.
func (n *serverName) awaitLookup() {
	if n.lookup != nil {
		<-n.lookup
	}
}
