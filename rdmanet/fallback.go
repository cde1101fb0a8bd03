package rdmanet

import (
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	defaultDelay    = 200 * time.Millisecond
	defaultRemember = time.Minute
	defaultSilence  = 500 * time.Millisecond
	// maxRemembered bounds the addresses whose outcome is kept.
	maxRemembered = 4096
)

// Fallback lets a [Dialer] or a [ListenConfig] use plain TCP beside RDMA, for a
// fleet in which only some hosts have a device. The zero value works. It keeps
// outcomes and counts, so use one for many dials, and do not change it after the first.
type Fallback struct {
	// Port is the port for TCP, which by default has the number of RDMA's. A
	// listener on kernel iWARP needs another, since there RDMA owns that TCP port.
	Port uint16
	// Delay is how long a dial tries RDMA alone before it starts TCP: 200 ms
	// by default, and five times as long for an address where RDMA has lately worked.
	Delay time.Duration
	// Remember is how long the outcome of a dial steers later ones to that address: a minute by default. If negative, it does not.
	Remember time.Duration
	// Silence is how long a listener on the embedded provider waits for a client's first
	// bytes before it takes it for TCP: 500 ms by default. A server that speaks first is delayed by it.
	Silence time.Duration

	overRDMA, overTCP atomic.Uint64

	mu       sync.Mutex
	outcomes map[string]outcome
}

// FallbackStats counts the connections that were dialled or accepted with a [Fallback], by the way that they went.
type FallbackStats struct{ RDMA, TCP uint64 }

// Stats returns the counts so far.
func (f *Fallback) Stats() FallbackStats { return FallbackStats{f.overRDMA.Load(), f.overTCP.Load()} }

// IsRDMA reports whether c is a [*Conn], or wraps one as a tls.Conn does. A connection that fell back to TCP is not.
func IsRDMA(c net.Conn) bool {
	if wrapper, ok := c.(interface{ NetConn() net.Conn }); ok {
		return IsRDMA(wrapper.NetConn())
	}
	_, ok := c.(*Conn)
	return ok
}

func (f *Fallback) counted(c net.Conn) net.Conn {
	if IsRDMA(c) {
		f.overRDMA.Add(1)
	} else {
		f.overTCP.Add(1)
	}
	return c
}

// way is how a connection went.
type way uint8

const (
	unknown way = iota
	overRDMA
	overTCP
)

type outcome struct {
	way     way
	expires time.Time
}

func (f *Fallback) recall(address string) way {
	f.mu.Lock()
	defer f.mu.Unlock()
	if o := f.outcomes[address]; time.Now().Before(o.expires) {
		return o.way
	}
	return unknown
}

func (f *Fallback) remember(address string, w way) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.outcomes == nil || len(f.outcomes) >= maxRemembered {
		f.outcomes = map[string]outcome{}
	}
	keep := f.Remember
	if keep == 0 {
		keep = defaultRemember
	}
	f.outcomes[address] = outcome{w, time.Now().Add(keep)}
}
