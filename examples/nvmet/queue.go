package main

import (
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	adminQueueID = 0
	// connectTimeout is how long a new queue waits for the host's Connect command.
	connectTimeout = 30 * time.Second
	noDeadline     = 0
)

var (
	errSilent  = errors.New("the host sent no Connect or Keep Alive in time")
	errOverrun = errors.New("the host has more commands under way than its queue holds")
)

// queue is a submission queue and its completion queue, on a connection of their own. Each message
// from the host is a command, and each message to the host is a completion. Only the connection's
// callbacks touch the queue, so it needs no lock.
type queue struct {
	target *target
	id     uint16
	depth  int

	conn *qpactor.Conn
	// controller is nil until the host's Connect command.
	controller *controller
	// head is how far the target has read in the host's ring of commands, which has depth entries.
	head int
	// unanswered counts the commands that have no completion yet.
	unanswered int
	// heldEvents counts the unanswered commands that are waiting for an asynchronous event.
	heldEvents int
	// keysToInvalidate has the host's memory key for each command whose completion is to invalidate
	// that key. It is nil if the device cannot invalidate keys.
	keysToInvalidate map[commandID]uint32
	// deadline ends the connection of a host that stays silent, because a raw connection does not
	// notice a dead peer by itself.
	deadline *qpactor.Timer
}

func (q *queue) isAdmin() bool { return q.id == adminQueueID }

func (q *queue) config() *qpactor.Config {
	return &qpactor.Config{
		Raw: true,
		// iWARP does not wait for a receive to be posted, so there is one for every command that
		// the host may have under way.
		RecvDepth: q.depth,
		// A command may need a READ or WRITE as well as its completion.
		SendDepth: 2 * q.depth,
		// The admin queue needs room for data too: SPDK's host puts as much in its admin commands
		// as in its writes.
		RecvSize: commandSize + maxCapsuleData,
	}
}

func (q *queue) handler() *qpactor.Handler {
	return &qpactor.Handler{OnOpen: q.onOpen, OnMessage: q.onMessage, OnClose: q.onClose}
}

func (q *queue) onOpen(c *qpactor.Conn) {
	q.conn = c
	if c.QP().Capabilities().Has(verbs.CapSendInvalidate) {
		q.keysToInvalidate = map[commandID]uint32{}
	}
	q.setDeadline(connectTimeout)
}

// setDeadline replaces the queue's deadline with one that is timeout from now, or with noDeadline.
func (q *queue) setDeadline(timeout time.Duration) {
	if q.deadline != nil {
		q.deadline.Stop()
	}
	if timeout != noDeadline {
		q.deadline = q.conn.AfterFunc(timeout, func() { q.conn.Abort(errSilent) })
	}
}

func (q *queue) onMessage(_ *qpactor.Conn, m qpactor.Message) {
	cmd := command{record: m.Data}
	q.head = (q.head + 1) % q.depth
	q.unanswered++
	switch {
	case len(m.Data) < commandSize:
		q.conn.Abort(fmt.Errorf("the host sent a capsule of %d bytes, which is too short for a command", len(m.Data)))
	case q.unanswered > q.depth:
		q.conn.Abort(errOverrun)
	case !cmd.hasSupportedFlags():
		q.complete(cmd.id(), statusInvalidField)
	case cmd.opcode() == opFabrics:
		q.executeFabrics(cmd)
	case q.controller == nil:
		q.complete(cmd.id(), statusOutOfSequence)
	case q.isAdmin():
		q.executeAdmin(cmd)
	default:
		q.executeIO(cmd)
	}
}

func (q *queue) onClose(_ *qpactor.Conn, err error) {
	if err != nil && !errors.Is(err, errControllerStopped) {
		log.Printf("queue %d: %v", q.id, err)
	}
	c := q.controller
	if c == nil {
		return
	}
	if !q.isAdmin() {
		c.detach(q.id)
		return
	}
	// A controller ends with its admin queue. Disabling it ends its I/O queues.
	q.target.removeController(c)
	c.configure(configDisabled)
	log.Printf("controller %d ended", c.id)
}

// complete sends the completion of a command that has no result.
func (q *queue) complete(id commandID, s status) { q.completeWith(id, s, 0) }

// completeWith sends the completion of a command.
func (q *queue) completeWith(id commandID, s status, result uint64) {
	if s != statusSuccess {
		// No failure of this target goes away by itself.
		s |= doNotRetry
	}
	completion := make(record, completionSize)
	completion.put64(0, result)
	completion.put16(8, uint16(q.head)) // SQHD
	completion.put16(10, q.id)          // SQID
	completion.put16(12, uint16(id))    // CID
	completion.put16(14, uint16(s)<<1)  // The status is above the phase tag, which stays 0.
	q.unanswered--
	if key, ok := q.keysToInvalidate[id]; ok {
		delete(q.keysToInvalidate, id)
		q.abortOn(q.conn.SendInvalidate(completion, key))
	} else {
		q.abortOn(q.conn.Send(completion))
	}
}

// abortOn ends the connection if it has refused an operation. Even a full send queue is a reason to
// end it, because a host that keeps to its queue's depth never fills the send queue.
func (q *queue) abortOn(err error) {
	if err != nil {
		q.conn.Abort(err)
	}
}
