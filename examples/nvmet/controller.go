package main

import (
	"errors"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The bits of the properties CC, which the host sets, and CSTS, in which the controller follows.
const (
	configEnable   = 1 << 0
	configShutdown = 3 << 14

	stateReady        = 1 << 0
	stateFatal        = 1 << 1
	stateShutdownDone = 2 << 2
)

var errControllerStopped = errors.New("the queue's controller was reset or has ended")

// host is who has connected, by its own word.
type host struct {
	nqn string
	id  [16]byte
}

// controller is one host's association with the subsystem or the discovery service.
// It lasts as long as its admin queue, and its I/O queues end with it.
type controller struct {
	id        uint16
	host      host
	discovery bool

	// These belong to the admin queue.
	keepAlive   time.Duration
	eventConfig uint32

	// I/O queues may run on other loops.
	mu       sync.Mutex
	config   uint32
	outcome  uint32
	ioQueues map[uint16]*qpactor.Conn
}

func isRunning(config uint32) bool { return config&(configEnable|configShutdown) == configEnable }

// configure sets CC. Unless that leaves the controller running, it ends the I/O queues.
func (c *controller) configure(config uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.config, c.outcome = config, 0
	if !isRunning(config) {
		for _, conn := range c.ioQueues {
			conn.Abort(errControllerStopped)
		}
	}
}

// finishShutdown shows in CSTS how the shutdown's sync went.
func (c *controller) finishShutdown(s status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.config&configShutdown == 0:
	case s == statusSuccess:
		c.outcome = stateShutdownDone
	default:
		c.outcome = stateFatal
	}
}

// properties returns CC and CSTS.
func (c *controller) properties() (config, state uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A reset is over only when the I/O queues are, for until then a write from before it could still land.
	if c.config&configEnable != 0 || len(c.ioQueues) > 0 {
		state = stateReady
	}
	return c.config, state | c.outcome
}

// attach adds an I/O queue, unless the controller is not running or has one with that id.
func (c *controller) attach(id uint16, conn *qpactor.Conn) status {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !isRunning(c.config):
		return statusOutOfSequence
	case c.ioQueues[id] != nil:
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
