// Package queues keeps the accounts of one loop's queues: for each device a PD,
// buffer pools, CQs and SRQs, and for each QP a Link. It turns completions into
// calls on a link's owner, and gathers work requests into one post for each device.
//
// It has no goroutine of its own. Its Host, the reactor, calls it, and a method
// marked "reactor only" touches state that has no lock. One marked "slow" may
// block, and belongs on a lane.
package queues

import (
	"cmp"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ErrClosed is the error of a loop that is shutting down, or has.
var ErrClosed error = closedError{}

type closedError struct{}

func (closedError) Error() string { return "the loop is shut down" }
func (closedError) Unwrap() error { return net.ErrClosed }

// Host is the event loop that drives a Set.
type Host interface {
	// Post runs f on the reactor, and reports false once that has stopped.
	Post(f func()) bool
	// After runs f on the reactor after d.
	After(d time.Duration, f func()) *time.Timer
	// Watch runs ready on the reactor while fd is in a wanted condition.
	Watch(fd int, want sys.Readiness, ready func(sys.Readiness)) (Source, error)
}

// Source is a descriptor that a Host watches. Any goroutine may use it.
type Source interface {
	// Want changes what the descriptor is watched for. With nothing, it leaves the epoll set meanwhile.
	Want(sys.Readiness) error
	// Remove ends the watch. Call it before closing the descriptor.
	Remove()
}

// Shortages counts the times that something shared ran short.
type Shortages struct {
	// Receives counts messages that were copied to free their receive buffer,
	// and Sends the failures to register more send buffers.
	Receives, Sends atomic.Uint64
	// SharedLow counts the limit events of SRQs, and HoldersEnded the links ended with ErrSilentHolder.
	SharedLow, HoldersEnded atomic.Uint64
}

// Set is one loop's queues, on all its devices.
type Set struct {
	Shortages Shortages

	host   Host
	log    *zap.Logger
	lanes  lane.Set
	budget *bufpool.Budget

	// describing is held during the first look at a device, which is slow, so that callers who come together share it.
	describing sync.Mutex

	mu     sync.Mutex
	open   map[*verbs.Device]*Device
	sealed bool
	err    error

	// These belong to the reactor.
	links    slots.Table[*Link]
	shared   slots.Table[*sharedQueue]
	attached []*Device
	// hot is the CQs that are polled, and latest the place of the one that last was. The others are armed.
	hot    []*completionQueue
	latest int
	// streak counts the polls of that one since the last post, while each has been full.
	streak     int
	sweptSince time.Time
	fetched    fetched
}

// NewSet makes a set that registers at most memoryLimit bytes.
func NewSet(host Host, lanes lane.Set, log *zap.Logger, memoryLimit int64) *Set {
	return &Set{
		host: host, log: log, lanes: lanes, open: map[*verbs.Device]*Device{},
		budget: bufpool.NewBudget(memoryLimit, "raise loop.Config.MemoryLimit"),
	}
}

// MemoryUsage returns the state of the loop's registered memory.
func (s *Set) MemoryUsage() bufpool.Usage { return s.budget.Usage() }

// Device returns the loop's state for dev, open, which the caller must Release. It is slow.
func (s *Set) Device(dev *verbs.Device) (*Device, error) {
	if dev == nil {
		return nil, errors.New("no RDMA device is tied to this address")
	}
	d, err := s.acquire(dev)
	if d == nil && err == nil {
		d, err = s.reserveFirst(dev)
	}
	if err != nil {
		return nil, err
	}
	if err := d.Open(); err != nil {
		d.Release()
		return nil, err
	}
	return d, nil
}

// reserveFirst is reserve for a device that the loop may not know yet. It is slow.
func (s *Set) reserveFirst(dev *verbs.Device) (*Device, error) {
	s.describing.Lock()
	defer s.describing.Unlock()
	if d, err := s.acquire(dev); d != nil || err != nil {
		return d, err
	}
	return s.reserve(dev, maxTransferOn(dev))
}

// Reserve is [Set.Device] for the device of other, which may be another loop's. It never
// waits, so the result may not be open yet: call [Device.Open] before using its PD.
func (s *Set) Reserve(other *Device) (*Device, error) {
	return s.reserve(other.Verbs, other.MaxTransfer)
}

func (s *Set) reserve(dev *verbs.Device, maxTransfer int) (*Device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d, err := s.acquireLocked(dev); d != nil || err != nil {
		return d, err
	}
	d := &Device{set: s, Verbs: dev, raw: handle.Get[provider.Device](dev), MaxTransfer: maxTransfer, users: 1}
	d.describe()
	s.open[dev] = d
	return d, nil
}

func (s *Set) acquire(dev *verbs.Device) (*Device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.acquireLocked(dev)
}

// acquireLocked returns nil, and no error, if the loop has no usable state for dev.
func (s *Set) acquireLocked(dev *verbs.Device) (*Device, error) {
	if s.sealed {
		return nil, ErrClosed
	}
	if d := s.open[dev]; d != nil && d.Acquire() == nil {
		return d, nil
	}
	return nil, nil
}

// maxTransferOn is slow.
func maxTransferOn(dev *verbs.Device) int {
	port, err := handle.Get[provider.Device](dev).Port(1)
	if err != nil || port.MaxMessageSize == 0 {
		return bufpool.MaxSize
	}
	return int(min(port.MaxMessageSize, bufpool.MaxSize))
}

// Open makes the device's PD and channels. The first call is slow, and so is any that meets it.
// After a failure, later users of the device get fresh state.
func (d *Device) Open() error {
	d.opening.Do(func() {
		d.openErr = d.open()
		if d.openErr == nil {
			d.set.host.Post(d.attach)
			return
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.failure = cmp.Or(d.failure, d.openErr)
	})
	return d.openErr
}

// preventOpen waits for an Open that is under way, and fails those to come.
func (d *Device) preventOpen() { d.opening.Do(func() { d.openErr = ErrClosed }) }

// Seal refuses to open any more devices.
func (s *Set) Seal() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sealed = true
}

// Close has every device destroyed, on a lane. It follows Seal and the end of every link. Reactor only.
func (s *Set) Close() {
	s.mu.Lock()
	devices := slices.Collect(maps.Values(s.open))
	s.mu.Unlock()
	for _, d := range devices {
		d.retire()
	}
}

// Err says what the user kept Close from releasing. Call it once the lanes are idle.
func (s *Set) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (s *Set) leftOpen(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = errors.Join(s.err, err)
}

// Submit posts all that has been gathered since the last call. Reactor only.
func (s *Set) Submit() {
	for _, d := range s.attached {
		d.submit()
	}
}

// SweepingSince sets the start of the period that Link.RanDry speaks of. Reactor only.
func (s *Set) SweepingSince(t time.Time) { s.sweptSince = t }
