package main

import (
	"log"
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	discoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"

	adminDepth = 32
	ioDepth    = 128
	// A write of up to this size comes with its command, which saves a round trip.
	maxCapsuleData = 4 << 10
	maxTransfer    = 1 << 20

	// Each controller has a connection, so this also leaves a controller id for each.
	maxConnections  = 1024
	maxControllerID = 0xffef
)

// target is one NVMe subsystem with one namespace, and the discovery service that names it.
type target struct {
	nqn       string
	namespace *namespace
	// ioQueues is the most that one controller gets.
	ioQueues uint16

	mu          sync.Mutex
	controllers map[uint16]*controller
	lastID      uint16
}

func newTarget(nqn string, ns *namespace, ioQueues uint16) *target {
	return &target{nqn: nqn, namespace: ns, ioQueues: ioQueues, controllers: map[uint16]*controller{}}
}

// listen serves hosts until the loops shut down.
func (t *target) listen(loops *loop.Group, address string) (*qpactor.Listener, error) {
	config := qpactor.Config{Raw: true, MaxConns: maxConnections, RefusalData: refusedNoResources.privateData()}
	return qpactor.ListenGroup(loops, address, config, qpactor.Handler{OnRequest: t.admit})
}

// admit answers the request for a connection, which is to carry one queue.
func (t *target) admit(r *qpactor.Request) {
	q, why := t.newQueue(r.PrivateData())
	if q != nil {
		_, err := r.AcceptWith(qpactor.AcceptOptions{PrivateData: acceptance(q.depth), Config: q.config(), Handler: q.handler()})
		if err == nil {
			return
		}
		log.Print(err)
		why = refusedNoResources
	}
	_ = r.Reject(why.privateData()) // It fails only if the host has gone.
}

func (t *target) newQueue(request record) (*queue, refusal) {
	if len(request) < privateDataSize {
		return nil, refusedLength
	}
	q := &queue{target: t, id: request.get16(2), depth: int(request.get16(6)) + 1}
	switch {
	case request.get16(0) != 0:
		return nil, refusedFormat
	case q.id > t.ioQueues:
		return nil, refusedQueueID
	case request.get16(4) == 0:
		return nil, refusedReceiveSize
	case q.depth < 2 || q.depth > ioDepth || q.isAdmin() && q.depth > adminDepth:
		return nil, refusedSendSize
	}
	return q, 0
}

// add gives the controller an id. Ids go round, so that a late queue of a controller that has ended joins no other.
func (t *target) add(c *controller) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for c.id == 0 || t.controllers[c.id] != nil {
		t.lastID = t.lastID%maxControllerID + 1
		c.id = t.lastID
	}
	t.controllers[c.id] = c
}

func (t *target) find(id uint16) *controller {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.controllers[id]
}

func (t *target) remove(c *controller) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.controllers, c.id)
}
