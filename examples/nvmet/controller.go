package main

import (
	"errors"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The bits of the property CC, with which the host configures the controller.
const (
	configDisabled = 0
	configEnable   = 1 << 0
	configShutdown = 3 << 14
)

// The bits of the property CSTS, with which the controller reports its state.
const (
	stateReady        = 1 << 0
	stateFatal        = 1 << 1
	stateShutdownDone = 2 << 2
)

var errControllerStopped = errors.New("the queue's controller was reset or has ended")

// hostIdentity is who a host says that it is. Nothing authenticates it.
type hostIdentity struct {
	nqn string
	id  [16]byte
}

// controller is one host's association with the subsystem or with the discovery service. It lasts
// as long as its admin queue, and its I/O queues end with it.
type controller struct {
	id        uint16
	host      hostIdentity
	discovery bool

	// Only the admin queue's callbacks touch these two fields.
	keepAlive   time.Duration
	eventConfig uint32

	// mu guards the remaining fields, because the I/O queues may run on other loops.
	mu sync.Mutex
	// config is the property CC.
	config uint32
	// shutdownState has the bits of CSTS that say how a shutdown went.
	shutdownState uint32
	ioQueues      map[uint16]*qpactor.Conn
}

// isRunning reports whether a value of CC enables the controller, and asks for no shutdown.
func isRunning(config uint32) bool {
	return config&configEnable != 0 && config&configShutdown == 0
}

// configure sets CC. Unless the new value leaves the controller running, it ends the I/O queues.
func (c *controller) configure(config uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.config = config
	c.shutdownState = 0
	if !isRunning(config) {
		for _, conn := range c.ioQueues {
			conn.Abort(errControllerStopped)
		}
	}
}

// finishShutdown records in CSTS how a shutdown's sync went. It does nothing unless CC still asks
// for a shutdown.
func (c *controller) finishShutdown(s status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.config&configShutdown == 0 {
		return
	}
	if s == statusSuccess {
		c.shutdownState = stateShutdownDone
	} else {
		c.shutdownState = stateFatal
	}
}

// properties returns CC and CSTS.
func (c *controller) properties() (config, state uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	state = c.shutdownState
	// The host takes a reset to be over when the controller is no longer ready. That must wait
	// until the I/O queues have ended, because until then a write from before the reset could still
	// land.
	if c.config&configEnable != 0 || len(c.ioQueues) > 0 {
		state |= stateReady
	}
	return c.config, state
}

// attach adds an I/O queue. It fails if the controller is not running, or has a queue with that id.
func (c *controller) attach(id uint16, conn *qpactor.Conn) status {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !isRunning(c.config) {
		return statusOutOfSequence
	}
	if c.ioQueues[id] != nil {
		return statusInvalidQueueID
	}
	c.ioQueues[id] = conn
	return statusSuccess
}

func (c *controller) detach(id uint16) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.ioQueues, id)
}
