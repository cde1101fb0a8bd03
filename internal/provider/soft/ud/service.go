//go:build linux

package ud

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
)

// drainInterval is how many datagrams the process sends before it reads its own sockets. Linux's
// default socket buffer holds twice that many datagrams.
const drainInterval = 64

// Service is what the UD QPs of one device share. Any goroutine may use it.
type Service struct {
	// RepostGrace is how long datagrams wait in a socket after its receive queue has run dry. It
	// may be changed only before the first QP is made.
	RepostGrace time.Duration

	dev       *base.Device
	receivers receivers

	// mu guards joins, which lists the memberships in each group, the oldest first.
	mu    sync.Mutex
	joins map[netip.Addr][]*Membership
}

// NewService returns the service of dev, with the default grace.
func NewService(dev *base.Device) *Service {
	return &Service{RepostGrace: 100 * time.Millisecond, dev: dev, joins: map[netip.Addr][]*Membership{}}
}

// receivers is the set of the engines, or epoll sets, that watch the sockets of UD QPs. A NIC fills
// posted receives even while their owner is busy sending. Here a sender has to serve the engines
// itself now and then, before its own datagrams overflow a socket.
type receivers struct {
	// sent counts the datagrams that were posted since the engines were last served.
	sent atomic.Int32

	// mu guards qps, which counts the QPs of each engine.
	mu  sync.Mutex
	qps map[*engine.Engine]int
	// engines is a copy of the keys of qps, which senders read with no lock.
	engines atomic.Pointer[[]*engine.Engine]
}

func (r *receivers) add(e *engine.Engine)    { r.count(e, 1) }
func (r *receivers) remove(e *engine.Engine) { r.count(e, -1) }

func (r *receivers) count(e *engine.Engine, change int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.qps == nil {
		r.qps = map[*engine.Engine]int{}
	}
	r.qps[e] += change
	if r.qps[e] == 0 {
		delete(r.qps, e)
	}
	engines := slices.Collect(maps.Keys(r.qps))
	r.engines.Store(&engines)
}

// noteSent counts posted datagrams, and serves all the engines after each drainInterval of them.
// The caller must hold no QP's lock.
func (r *receivers) noteSent(count int32) {
	if r.sent.Add(count) < drainInterval {
		return
	}
	r.sent.Store(0)
	for _, e := range *r.engines.Load() {
		e.ServeReady()
	}
}
