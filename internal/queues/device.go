package queues

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/topology"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Device is what one loop's QPs share on one RDMA device. It is made and opened in device_open.go,
// and ends in device_close.go. Each group of its fields says who may touch it.
type Device struct {
	// The exported fields never change, and any goroutine may use them. PD and Place are set by
	// Open, and the other fields from the start.
	Traits
	Verbs *verbs.Device
	PD    *verbs.PD
	Place topology.Place
	// Sends, Receives and Reads are separate pools, so that no use can starve another. Peers have
	// no access to any of them.
	Sends, Receives, Reads *bufpool.Pool
	// LinkShare is how many bytes of send buffers one link may hold.
	LinkShare int
	// MaxTransfer is the most bytes that one request can move.
	MaxTransfer int

	// These never change after Open either.
	set     *Set
	raw     provider.Device
	channel *verbs.CompChannel
	async   *verbs.AsyncQueue
	// eventHolder is the channel, if its events can be held back, and otherwise nil.
	eventHolder provider.EventHolder
	// chainPoster is the device, if it takes a batch's chains as they are, and otherwise nil.
	chainPoster provider.ChainPoster

	// openErr is set inside openOnce.
	openOnce sync.Once
	openErr  error

	// createMu is held while a CQ or an SRQ is made, which is slow. The reactor must never take it.
	createMu sync.Mutex
	// growingOptional is set while a lane grows a pool for TrySendBuffer or TryReceiveBuffer.
	growingOptional atomic.Bool

	// mu guards this group.
	mu sync.Mutex
	// users counts the calls of Acquire that have not been released.
	users int
	// failure is why the device can no longer be used, or nil.
	failure error
	retired bool
	cqs     []*completionQueue
	// shared holds the SRQs that new links may use.
	shared map[sharedSpec]*sharedQueue
	// regions holds what has been given to AddRegion.
	regions map[io.Closer]struct{}
	// sinks holds the private pools in which single links' READs land (link_read.go).
	sinks map[*bufpool.Pool]struct{}

	// The rest belongs to the reactor. batch holds the work requests that have yet to be posted.
	batch       provider.Batch
	batchNumber batchNumber
	// lists is scratch space for a device with no chainPoster. There each chain is copied into a
	// list of adjacent requests before it is posted.
	lists provider.Batch
	// toldOfPost holds the links that need to hear when the batch is posted.
	toldOfPost []*Link
	// postRaisedEvents is set if the post itself has raised events that eventHolder held back.
	postRaisedEvents bool
	// attachedCQs and attachedSRQs hold the queues that the reactor has begun to serve.
	attachedCQs  []*completionQueue
	attachedSRQs []*sharedQueue
	numbers      numberTable
	// bufferWait holds the links that wait for one of the device's pools to grow.
	bufferWait bufferWait
	// The two sources are nil before attach, and after the device has failed.
	channelSource, asyncSource Source
	channelState               channelState
	tails                      tailWatch
	trimTimer                  *time.Timer
}

// Err returns why the device can no longer be used, or nil. Any goroutine may call it.
func (d *Device) Err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure
}

// Acquire keeps the device's queues from being destroyed until Release. It returns an error if the
// device has failed. Any goroutine may call it.
func (d *Device) Acquire() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure == nil {
		d.users++
	}
	return d.failure
}

// Release undoes Acquire, Set.Device or Set.Reserve. A device that has failed is destroyed when its
// last user releases it. Any goroutine may call Release.
func (d *Device) Release() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.users--
	if d.users == 0 && d.failure != nil {
		d.set.host.Post(d.retireIfUnused)
	}
}

// AddRegion has the device close region before it closes its PD, unless RemoveRegion comes first.
// It returns an error if the device has failed. Any goroutine may call it.
func (d *Device) AddRegion(region io.Closer) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure == nil {
		d.regions[region] = struct{}{}
	}
	return d.failure
}

// RemoveRegion undoes AddRegion. Any goroutine may call it.
func (d *Device) RemoveRegion(region io.Closer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.regions, region)
}
