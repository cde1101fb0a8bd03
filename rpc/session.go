package rpc

import (
	"net/netip"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// A session is one client's use of one server. It has a main connection, and for bulk data either
// at most one more connection or some rails. This file has what its two ends share.

// Peer describes the other end of a session, and the provider through which it is reached.
type Peer struct {
	// Addr is the address of the session's first connection, whichever connection a call takes.
	Addr netip.AddrPort
	// Provider is this end's RDMA stack.
	Provider verbs.ProviderName
	// Fallback is set if the session runs on the loop in ClientConfig.Fallback or
	// ServerConfig.Fallback. On a host with no device the main loop is on the embedded provider
	// too, so use Provider to learn whether a device carries the session.
	Fallback bool
}

func peerOf(conn *qpactor.Conn, fallback *loop.Loop) Peer {
	return Peer{Addr: conn.RemoteAddr(), Provider: conn.Loop().Provider().Name(), Fallback: conn.Loop() == fallback}
}

// closeOrAbort closes a connection gracefully if cause is nil, and otherwise aborts it.
func closeOrAbort(conn *qpactor.Conn, cause error) {
	if cause != nil {
		conn.Abort(cause)
	} else {
		_ = conn.Close() // It only begins the close, and cannot fail.
	}
}

// bulkSize is the size above which a message or an offer counts as bulk data.
const bulkSize = 64 << 10

// An offer of up to shortOffer bytes is one slice. A request or an offer above longTransfer keeps
// its connection's window full for a while, so one short offer at a time takes the main connection
// instead of waiting behind that.
const (
	shortOffer   = 256 << 10
	longTransfer = 2 << 20
)

// bulkBytesOf returns what a request of the given size counts against a budget. A small request
// counts nothing, because the limit on the number of requests already bounds those.
func bulkBytesOf(size int) int {
	if size <= bulkSize {
		return 0
	}
	return size
}

// budget limits the bytes of a session's unanswered bulk requests. The client and the server each
// keep one, with the same limit.
type budget struct{ used, limit int }

// take counts size bytes, and reports whether they fitted. An unused budget takes any size, so that
// no request is too large to be sent at all.
func (b *budget) take(size int) bool {
	if size > 0 && b.used > 0 && size > b.limit-b.used {
		return false
	}
	b.used += size
	return true
}

func (b *budget) giveBack(size int) { b.used -= size }

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

// nudge signals a channel that has room for one signal, unless one waits there already.
func nudge(channel chan<- struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}
