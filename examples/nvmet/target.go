package main

import "sync"

const (
	discoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"

	// A queue holds from minDepth commands up to adminDepth or ioDepth, as its host chooses.
	minDepth   = 2
	adminDepth = 32
	ioDepth    = 128

	// maxCapsuleData is the size of the largest write whose data may come with its command, which
	// saves a round trip.
	maxCapsuleData = 4 << 10
	// maxTransfer is the most data that one command may move.
	maxTransfer = 1 << 20

	// Each controller has a connection, so maxConnections also ensures that a controller id is
	// always free.
	maxConnections  = 1024
	maxControllerID = 0xffef
)

// target is one NVMe subsystem with one namespace, and the discovery service that names it. The
// queues of all hosts share it.
type target struct {
	nqn       string
	namespace *namespace
	// maxIOQueues is the most I/O queues that one controller gets.
	maxIOQueues uint16

	mu          sync.Mutex
	controllers map[uint16]*controller
	lastID      uint16
}

func newTarget(nqn string, ns *namespace, maxIOQueues uint16) *target {
	return &target{nqn: nqn, namespace: ns, maxIOQueues: maxIOQueues, controllers: map[uint16]*controller{}}
}

// addController gives c the next free id. An id is reused only after the ids have wrapped around,
// so a late I/O queue of a controller that has ended does not join another controller.
func (t *target) addController(c *controller) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for {
		t.lastID = t.lastID%maxControllerID + 1
		if t.controllers[t.lastID] == nil {
			break
		}
	}
	c.id = t.lastID
	t.controllers[c.id] = c
}

// findController returns nil if no controller has that id.
func (t *target) findController(id uint16) *controller {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.controllers[id]
}

func (t *target) removeController(c *controller) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.controllers, c.id)
}
