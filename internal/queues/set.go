package queues

import (
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ErrClosed is the error of a loop whose shutdown has begun. It matches net.ErrClosed.
var ErrClosed = errs.Worded(net.ErrClosed, "the loop is shut down")

// Host is the event loop that drives a Set. Any goroutine may call its methods.
type Host interface {
	// Post has f run on the reactor, and reports false once the reactor has stopped.
	Post(f func()) bool
	// After has f run on the reactor after d.
	After(d time.Duration, f func()) *time.Timer
	// Watch has ready run on the reactor while fd is in a wanted condition.
	Watch(fd int, want sys.Readiness, ready func(sys.Readiness)) (Source, error)
}

// Source is a descriptor that a Host watches. Any goroutine may call its methods.
type Source interface {
	// Want changes what the descriptor is watched for. While that is nothing, the descriptor is out
	// of the epoll set.
	Want(sys.Readiness) error
	// Remove ends the watch. Call it before closing the descriptor.
	Remove()
}

// Shortages counts the times that something shared ran short. Any goroutine may read it.
type Shortages struct {
	// Receives counts the messages that were copied to free their receive buffers.
	Receives atomic.Uint64
	// Sends counts the failures to register more send buffers.
	Sends atomic.Uint64
	// SharedLow counts the limit events of SRQs.
	SharedLow atomic.Uint64
	// SilentPeersEnded counts the links that were ended with ErrSilentPeer.
	SilentPeersEnded atomic.Uint64
}

// Set is one loop's queues, on all its devices. Each group of its fields says who may touch it.
type Set struct {
	Shortages Shortages

	// These never change, and any goroutine may use them.
	host   Host
	log    *zap.Logger
	lanes  lane.Set
	budget *bufpool.Budget

	// queryMu is held during the first query of a device. That is slow, and the lock makes the
	// callers of a burst share one query. The reactor must never take it.
	queryMu sync.Mutex

	// mu guards devices, sealed and err.
	mu      sync.Mutex
	devices map[*verbs.Device]*Device
	sealed  bool
	err     error

	// The rest belongs to the reactor. The key in a work request's id leads into links or shared.
	links  slots.Table[*Link]
	shared slots.Table[*sharedQueue]
	// attached holds the devices whose descriptors the reactor watches and whose batches it posts.
	attached []*Device
	// active holds the CQs that each pass may poll. All other CQs are armed.
	active []*completionQueue
	// lastPolled is the index in active of the CQ that was polled last.
	lastPolled int
	// fullPolls counts the polls of that CQ since the last post, as long as each has come back
	// full.
	fullPolls int
	// sweptSince is the start of the period that Link.RanDry speaks of.
	sweptSince time.Time
	// progress is what the last call of Progressed found.
	progress uint32
	// readers is the list of descriptors on which BlockOnUnwatched blocks.
	readers sys.Readers
	fetched fetched
}

// NewSet makes a set that registers at most memoryLimit bytes.
func NewSet(host Host, lanes lane.Set, log *zap.Logger, memoryLimit int64) *Set {
	return &Set{
		host:    host,
		log:     log,
		lanes:   lanes,
		budget:  bufpool.NewBudget(memoryLimit, "raise loop.Config.MemoryLimit"),
		devices: map[*verbs.Device]*Device{},
	}
}

// MemoryUsage returns the state of the loop's registered memory. Any goroutine may call it.
func (s *Set) MemoryUsage() bufpool.Usage { return s.budget.Usage() }

// SweepingSince tells the set when the owner that is about to be swept was last swept, which
// Link.RanDry needs. Reactor only.
func (s *Set) SweepingSince(t time.Time) { s.sweptSince = t }

// Seal makes the set refuse all later requests for a device. Any goroutine may call it.
func (s *Set) Seal() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sealed = true
}

// Close has every device destroyed, on a lane. Call it after Seal, once every link has ended.
// Reactor only.
func (s *Set) Close() {
	s.mu.Lock()
	devices := slices.Collect(maps.Values(s.devices))
	s.mu.Unlock()
	for _, d := range devices {
		d.retire()
	}
}

// Err says what Close could not release because the user still has objects on it. Call it once the
// lanes are idle.
func (s *Set) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (s *Set) noteLeftOpen(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = errors.Join(s.err, err)
}
