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

// serverName is one of the addresses that NewClient was given, with the IP addresses behind it.
// Only the goroutine that dials uses it.
type serverName struct {
	address string
	// known is the answer of the last look-up that succeeded.
	known []netip.AddrPort
	// alternates is where the last session's rails reached its server.
	alternates []netip.AddrPort
	// lastUsed is the address of the last session. Dials begin with it if lastWasUseful is set, and
	// otherwise with the address after it.
	lastUsed      netip.AddrPort
	lastWasUseful bool
	// lookup brings the answer of the look-up under way, and is nil if there is none. A look-up
	// goes on after a dial has stopped waiting for it.
	lookup chan lookupAnswer
}

type lookupAnswer struct {
	addrs []netip.AddrPort
	err   error
}

// resolve looks the name up, and returns its IP addresses in the order in which to dial them. It
// fails only if no look-up has ever succeeded.
func (n *serverName) resolve(ctx context.Context, config *qpactor.Config) ([]netip.AddrPort, error) {
	if len(n.lookup) > 0 {
		// This answer came after the last dial had stopped waiting, and may be stale. It is kept
		// only in case the new look-up is slow too.
		_ = n.endLookup(<-n.lookup)
	}
	if n.lookup == nil {
		n.startLookup(ctx, config.Family)
	}
	var timeout <-chan time.Time
	if len(n.known) > 0 {
		timeout = time.After(refreshWait)
	} else if config.HandshakeTimeout > 0 {
		timeout = time.After(config.HandshakeTimeout)
	}
	var err error
	select {
	case answer := <-n.lookup:
		err = n.endLookup(answer)
	case <-timeout:
		err = fmt.Errorf("resolve %q: no answer from DNS within Conn.HandshakeTimeout: %w",
			n.address, os.ErrDeadlineExceeded)
	}
	if len(n.known) == 0 {
		return nil, &qpactor.Error{Op: "dial", Err: err}
	}
	return n.dialOrder(), nil
}

func (n *serverName) startLookup(ctx context.Context, family cmevents.Family) {
	answer := make(chan lookupAnswer, 1)
	n.lookup = answer
	go func() {
		addrs, err := cmevents.ResolveAll(ctx, family, n.address)
		answer <- lookupAnswer{addrs: addrs, err: err}
	}()
}

// endLookup keeps the addresses of a look-up that succeeded, or returns its error.
func (n *serverName) endLookup(answer lookupAnswer) error {
	n.lookup = nil
	if answer.err == nil {
		n.known = answer.addrs
	}
	return answer.err
}

// awaitLookup waits for the look-up under way, if there is one. A look-up ends when the context
// given to resolve does.
func (n *serverName) awaitLookup() {
	if n.lookup != nil {
		<-n.lookup
	}
}

// dialOrder returns the known addresses, rotated so that the one to dial first is in front. The
// alternates follow them.
func (n *serverName) dialOrder() []netip.AddrPort {
	first := slices.Index(n.known, n.lastUsed)
	if first < 0 {
		first = 0
	} else if !n.lastWasUseful {
		first++
	}
	order := slices.Concat(n.known[first:], n.known[:first])
	for _, addr := range n.alternates {
		if !slices.Contains(order, addr) {
			order = append(order, addr)
		}
	}
	return order
}

// recordUse notes where the last session went, and whether dialer.useServer found that server
// useful.
func (n *serverName) recordUse(addr netip.AddrPort, useful bool) {
	n.lastUsed = addr
	n.lastWasUseful = useful
}
