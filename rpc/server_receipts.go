package rpc

import (
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// A completion does not show that the client has the bytes: on iWARP they have only left, and on a
// NIC a message by another port can still overtake them. So in a session with rails, the server
// follows its WRITEs and answers with a probe. The client's echo of it is their receipt.

// Small answers share a probe, which is sent once there are probeEvery, or after probeDelay.
const (
	probeEvery = 32
	probeDelay = 10 * time.Millisecond
)

// unconfirmed is something that has been given to a connection. Exactly one of its methods is
// called, once, with no lock held.
type unconfirmed interface {
	// arrived says that the client has it, and that the connection still worked afterwards.
	arrived()
	// lost says that the connection is settled, and that the client may or may not have it.
	lost()
}

// receipts holds what a connection has yet to see confirmed, oldest first.
type receipts struct {
	mu      sync.Mutex
	waiting fifo.Queue[unconfirmed]
	// confirmed counts the items that have arrived, and probed those that a probe has followed. A
	// probe's id is that count. Both wrap around.
	confirmed, probed uint32
	// timer sends the probe for small answers. isTimed is set while it runs.
	timer   *time.Timer
	isTimed bool
	settled bool
}

// expect adds an item that is already in conn's send queue, and sends a probe behind it.
func (r *receipts) expect(conn *qpactor.Conn, item unconfirmed) {
	r.mu.Lock()
	if r.addOrUnlock(item) {
		r.probeAndUnlock(conn)
	}
}

// expectSoon is expect for an item whose receipt is not urgent.
func (r *receipts) expectSoon(conn *qpactor.Conn, item unconfirmed) {
	r.mu.Lock()
	if !r.addOrUnlock(item) {
		return
	}
	if r.addedLocked()-r.probed >= probeEvery {
		r.probeAndUnlock(conn)
		return
	}
	defer r.mu.Unlock()
	if r.isTimed {
		return
	}
	r.isTimed = true
	r.timer = time.AfterFunc(probeDelay, func() {
		r.mu.Lock()
		r.isTimed = false
		r.probeAndUnlock(conn)
	})
}

// addOrUnlock adds an item and reports true. If the connection is settled it releases the lock
// instead, and tells the item that it is lost.
func (r *receipts) addOrUnlock(item unconfirmed) bool {
	if r.settled {
		r.mu.Unlock()
		item.lost()
		return false
	}
	r.waiting.Push(item)
	return true
}

func (r *receipts) addedLocked() uint32 { return r.confirmed + uint32(r.waiting.Len()) }

func (r *receipts) probeAndUnlock(conn *qpactor.Conn) {
	added := r.addedLocked()
	isNeeded := added != r.probed && !r.settled
	r.probed = added
	r.mu.Unlock()
	if isNeeded {
		signal(conn, kindProbe, added)
	}
}

// onEcho confirms the items up to a probe. Probes can overtake one another before they are sent, so
// an echo may have nothing left to confirm.
func (r *receipts) onEcho(id uint32) error {
	for {
		item, err := r.takeUpTo(id)
		if item == nil {
			return err
		}
		item.arrived()
	}
}

func (r *receipts) takeUpTo(id uint32) (unconfirmed, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.settled || int32(id-r.confirmed) <= 0:
		return nil, nil
	case id-r.confirmed > r.probed-r.confirmed:
		return nil, violation("an echo of the probe %d, which was not sent", id)
	}
	r.confirmed++
	return r.waiting.Pop(), nil
}

// giveUp tells all items, and those that are added later, that they are lost.
func (r *receipts) giveUp() {
	r.mu.Lock()
	r.settled = true
	waiting := r.waiting
	r.waiting = fifo.Queue[unconfirmed]{}
	if r.timer != nil {
		r.timer.Stop()
	}
	r.mu.Unlock()
	for waiting.Len() > 0 {
		waiting.Pop().lost()
	}
}
