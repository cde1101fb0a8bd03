package main

import (
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const connectTimeout = 30 * time.Second

var (
	errSilent  = errors.New("the host sent no Connect or Keep Alive in time")
	errOverrun = errors.New("the host has more commands under way than its queue holds")
)

// queue is a submission and a completion queue, on a connection of their own.
// Only that connection's callbacks touch it, so it needs no lock.
type queue struct {
	target *target
	id     uint16
	depth  int

	conn *qpactor.Conn
	// controller is nil until the host's Connect command.
	controller *controller
	// head is how far the target has read in the host's ring of depth commands.
	head int
	// unanswered counts commands, and heldEvents those of them that wait for an asynchronous event.
	unanswered, heldEvents int
	// keys has the host's key for each command whose answer is to revoke it. It is nil if the device cannot.
	keys map[commandID]uint32
	// A raw connection does not notice a dead peer, so deadline ends one that stays silent.
	deadline *qpactor.Timer
}

func (q *queue) isAdmin() bool { return q.id == 0 }

// config has a receive for every command that the host may send ahead, since iWARP does not wait for one.
// Admin commands may carry as much data as writes, as SPDK's do.
func (q *queue) config() *qpactor.Config {
	return &qpactor.Config{Raw: true, RecvDepth: q.depth, SendDepth: 2 * q.depth, RecvSize: commandSize + maxCapsuleData}
}

func (q *queue) handler() *qpactor.Handler {
	return &qpactor.Handler{OnOpen: q.onOpen, OnMessage: q.onMessage, OnClose: q.onClose}
}

func (q *queue) onOpen(c *qpactor.Conn) {
	q.conn = c
	if c.QP().Capabilities().Has(verbs.CapSendInvalidate) {
		q.keys = map[commandID]uint32{}
	}
	q.expectWithin(connectTimeout)
}

// expectWithin replaces the deadline. A limit of 0 leaves none.
func (q *queue) expectWithin(limit time.Duration) {
	if q.deadline != nil {
		q.deadline.Stop()
	}
	if limit > 0 {
		q.deadline = q.conn.AfterFunc(limit, func() { q.conn.Abort(errSilent) })
	}
}

func (q *queue) onMessage(_ *qpactor.Conn, m qpactor.Message) {
	cmd := command{m.Data}
	q.head = (q.head + 1) % q.depth
	q.unanswered++
	switch {
	case len(m.Data) < commandSize:
		q.conn.Abort(fmt.Errorf("the host sent a capsule of %d bytes, which is too short for a command", len(m.Data)))
	case q.unanswered > q.depth:
		q.conn.Abort(errOverrun)
	case !cmd.hasPlainFlags():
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
	switch c := q.controller; {
	case c == nil:
	case q.isAdmin():
		q.target.remove(c)
		c.configure(0)
		log.Printf("controller %d ended", c.id)
	default:
		c.detach(q.id)
	}
}

// complete answers a command that has no result.
func (q *queue) complete(id commandID, s status) { q.completeWith(id, s, 0) }

func (q *queue) completeWith(id commandID, s status, result uint64) {
	if s != statusSuccess {
		// No failure of this target goes away by itself.
		s |= doNotRetry
	}
	completion := make(record, completionSize)
	completion.put64(0, result)
	completion.put16(8, uint16(q.head))
	completion.put16(10, q.id)
	completion.put16(12, uint16(id))
	completion.put16(14, uint16(s)<<1)
	q.unanswered--
	if key, revoke := q.keys[id]; revoke {
		delete(q.keys, id)
		q.check(q.conn.SendInvalidate(completion, key))
	} else {
		q.check(q.conn.Send(completion))
	}
}

// hostMemory is the command's, whose key it notes if the host would like that revoked. A host otherwise does so itself, more slowly.
func (q *queue) hostMemory(cmd command, size int) (qpactor.Remote, status) {
	host, s := cmd.hostMemory(size)
	if s == statusSuccess && cmd.sglKind() == sglKeyedInvalidate && q.keys != nil {
		q.keys[cmd.id()] = host.Key
	}
	return host, s
}

// check ends the connection if it refused work. A host that keeps to its queue's depth never fills it.
func (q *queue) check(err error) {
	if err != nil {
		q.conn.Abort(err)
	}
}

// onSuccess makes the callback for a READ or WRITE. One that fails has ended the connection, and OnClose hears why.
func onSuccess(then func()) func(error) {
	return func(err error) {
		if err == nil {
			then()
		}
	}
}

// fetch fills dst with the command's data and runs then, or else fails the command.
func (q *queue) fetch(cmd command, dst qpactor.Buffer, then func()) {
	if cmd.sglKind() == sglInCapsule {
		data, s := cmd.capsuleData(dst.Len())
		if s != statusSuccess {
			q.complete(cmd.id(), s)
			return
		}
		copy(dst.Bytes(), data)
		then()
		return
	}
	host, s := q.hostMemory(cmd, dst.Len())
	if s != statusSuccess {
		q.complete(cmd.id(), s)
		return
	}
	q.check(q.conn.ReadFunc(dst, host, 0, onSuccess(then)))
}

// deliver answers the command with src as its data.
func (q *queue) deliver(cmd command, src qpactor.Buffer) {
	host, s := q.hostMemory(cmd, src.Len())
	if s == statusSuccess {
		// A message arrives after the WRITEs before it, and never if one fails, so the completion need not wait.
		q.check(q.conn.WriteFunc(host, 0, src, func(error) {}))
	}
	q.complete(cmd.id(), s)
}

// afterSync runs then, as a callback of the queue, once all that has been written so far is durable or cannot be.
func (q *queue) afterSync(then func(status)) {
	q.target.namespace.syncer.request(func(err error) {
		s := statusSuccess
		if err != nil {
			s = statusWriteFault
		}
		q.check(q.conn.Do(func() { then(s) }))
	})
}
