package qpactor

import (
	"fmt"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// QPs 0 and 1 are reserved for the management of the fabric.
const firstOrdinaryQP = 2

// Peer is the address of a UD QP, as seen from one local port. It is a plain value, which you may
// keep, compare, or use as the key of a map. An endpoint gives equal values for one peer, whether
// they come from a datagram, a dial or [Endpoint.PeerAt]. A [cmevents.UDInfo] converts to a Peer.
type Peer struct {
	// Path leads to the peer's port. On InfiniBand its DestLID names that port within the subnet,
	// and its DestGID beyond it.
	Path verbs.AHAttr
	// QPNumber is the number of the peer's QP.
	QPNumber uint32
	// QKey must be the key of the peer's QP, or else that QP drops the datagram. The sender of a
	// datagram is taken to have the same key as its receiver.
	QKey uint32
}

// Addr returns the peer's IP address on RoCEv2, and elsewhere its GID in the form of an IP address.
// It returns the zero value for a peer that is known only by its LID.
func (p Peer) Addr() netip.Addr {
	if !p.Path.Global {
		return netip.Addr{}
	}
	return p.Path.DestGID.Addr()
}

// String gives the address and the QP number.
func (p Peer) String() string {
	if p.QPNumber == verbs.MulticastQP {
		return "group " + p.Path.String()
	}
	return fmt.Sprintf("%s QP %d", p.Path, p.QPNumber)
}

// PeerAt returns the address of a QP without asking its host. The arguments are the peer's
// [Endpoint.LocalAddr], [Endpoint.QPNumber] and [Endpoint.QKey].
//
// An InfiniBand link has no IP addresses, so PeerAt gives [errors.ErrUnsupported] there. Fill in a
// [Peer] yourself instead.
func (e *Endpoint) PeerAt(addr netip.Addr, qp, qkey uint32) (Peer, error) {
	const op = "address a peer"
	if e.port.table.Load() == nil {
		return Peer{}, &Error{Op: op, Err: errNoDevice}
	}
	path, err := e.pathTo(addr)
	if err != nil {
		return Peer{}, &Error{Op: op, Err: err}
	}
	peer := Peer{Path: path, QPNumber: qp, QKey: qkey}
	if err := e.checkPeer(&peer); err != nil {
		return Peer{}, &Error{Op: op, Err: err}
	}
	return peer, nil
}

func (e *Endpoint) checkPeer(to *Peer) error {
	if to.Path.Port != e.portNumber {
		return errs.Invalid("the Peer is the zero value, or not for port %d; take one from this endpoint", e.portNumber)
	}
	if to.QPNumber < firstOrdinaryQP || to.QPNumber > verbs.MulticastQP {
		return errs.Invalid("%d is not the number of a UD QP, which is from %d to %d",
			to.QPNumber, firstOrdinaryQP, verbs.MulticastQP)
	}
	return nil
}
