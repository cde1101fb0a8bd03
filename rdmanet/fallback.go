package rdmanet

import (
	"cmp"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const (
	defaultDelay    = 200 * time.Millisecond
	defaultRemember = time.Minute
	defaultSilence  = 500 * time.Millisecond
	// maxRemembered bounds the number of addresses whose transport is remembered.
	maxRemembered = 4096
)

// Fallback lets a [Dialer] or a [ListenConfig] use plain TCP beside RDMA, for a fleet in which only
// some hosts have a device. The zero value works. It remembers how dials went and counts
// connections, so use one Fallback for many dials, and do not change its fields once it is in use.
//
// The TCP connections come from package net, and their peers need no rdmaloop. That differs from
// the Fallback of package rpc and of verbs.Provider, which both mean the embedded RDMA provider.
type Fallback struct {
	// Port is the port for TCP. By default TCP uses the same port number as RDMA. A listener on
	// kernel iWARP needs a different number, because iWARP runs over TCP and so already holds the
	// TCP port of the same number.
	Port uint16
	// Delay is how long a dial tries RDMA alone before it starts TCP too: 200 ms by default. The
	// delay is five times as long for an address where RDMA has won within the time in Remember.
	Delay time.Duration
	// Remember is how long the outcome of a dial steers later dials to that address: a minute by
	// default. If TCP won, later dials try TCP first. If RDMA won, they give RDMA a longer Delay.
	// If Remember is negative, nothing is remembered.
	Remember time.Duration
	// Silence is how long a listener on the embedded provider waits for a client's first bytes
	// before it takes that client for plain TCP: 500 ms by default. If the server speaks first in
	// your protocol, each TCP client is delayed by this long.
	Silence time.Duration

	rdmaConns, tcpConns atomic.Uint64

	mu sync.Mutex
	// lastDials has the transport that last worked for each "host:port".
	lastDials map[string]lastDial
}

// FallbackStats counts the connections that were dialled or accepted with a [Fallback], by the
// transport that they use.
type FallbackStats struct{ RDMA, TCP uint64 }

// Stats returns the counts so far. Any goroutine may call it.
func (f *Fallback) Stats() FallbackStats {
	return FallbackStats{RDMA: f.rdmaConns.Load(), TCP: f.tcpConns.Load()}
}

// IsRDMA reports whether c is a [*Conn], or wraps one as a tls.Conn does. It reports false for a
// connection that fell back to TCP.
func IsRDMA(c net.Conn) bool {
	if wrapper, ok := c.(interface{ NetConn() net.Conn }); ok {
		return IsRDMA(wrapper.NetConn())
	}
	_, ok := c.(*Conn)
	return ok
}

func (f *Fallback) count(c net.Conn) {
	if IsRDMA(c) {
		f.rdmaConns.Add(1)
	} else {
		f.tcpConns.Add(1)
	}
}

// tcpAddress returns the address for plain TCP that goes with an RDMA address.
func (f *Fallback) tcpAddress(address string) string {
	host, _, err := net.SplitHostPort(address)
	if f.Port == 0 || err != nil {
		return address
	}
	return net.JoinHostPort(host, strconv.Itoa(int(f.Port)))
}

// transport is what carries a connection.
type transport uint8

const (
	transportUnknown transport = iota
	transportRDMA
	transportTCP
)

type lastDial struct {
	transport transport
	expires   time.Time
}

// recall returns the transport that has lately worked for address, if any.
func (f *Fallback) recall(address string) transport {
	f.mu.Lock()
	defer f.mu.Unlock()
	if last := f.lastDials[address]; time.Now().Before(last.expires) {
		return last.transport
	}
	return transportUnknown
}

// remember records the transport for address. If the table is full, it first forgets everything.
func (f *Fallback) remember(address string, used transport) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.lastDials == nil || len(f.lastDials) >= maxRemembered {
		f.lastDials = map[string]lastDial{}
	}
	expires := time.Now().Add(cmp.Or(f.Remember, defaultRemember))
	f.lastDials[address] = lastDial{transport: used, expires: expires}
}
