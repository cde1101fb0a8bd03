package main

import (
	"log"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The types of fabrics command.
const (
	fabricsSetProperty = 0
	fabricsConnect     = 1
	fabricsGetProperty = 4
)

const (
	propertyCapabilities = 0x00
	propertyVersion      = 0x08
	propertyConfig       = 0x14
	propertyState        = 0x1c

	// The queues' depth, 7.5 s to become ready, and the NVM command set.
	capabilities = ioDepth - 1 | 15<<24 | 1<<37
	version      = 1<<16 | 4<<8
)

// The fields of a Connect command, and then those of its data.
const (
	connectFormat    = 40
	connectQueueID   = 42
	connectQueueSize = 44
	connectKeepAlive = 48

	connectHostID       = 0
	connectControllerID = 16
	connectSubsystem    = 256
	connectHost         = 512
	connectDataSize     = 1024

	// inConnectData marks the offset of a bad field as one in the data.
	inConnectData = 1 << 16
	anyController = 0xffff
)

// discoveryTimeout ends a discovery controller whose host asked for no keep-alive.
const discoveryTimeout = 2 * time.Minute

func (q *queue) executeFabrics(cmd command) {
	switch kind := cmd.record[4]; {
	case kind == fabricsConnect:
		q.connect(cmd)
	case !q.isAdmin() || kind != fabricsGetProperty && kind != fabricsSetProperty:
		q.complete(cmd.id(), statusInvalidOpcode)
	case q.controller == nil:
		q.complete(cmd.id(), statusOutOfSequence)
	case kind == fabricsGetProperty:
		q.getProperty(cmd)
	default:
		q.setProperty(cmd)
	}
}

// connect ties the queue to a controller. When it refuses, its result is the offset of the field at fault.
func (q *queue) connect(cmd command) {
	id, size := cmd.id(), int(cmd.get16(connectQueueSize))+1
	switch {
	case cmd.get16(connectFormat) != 0:
		q.complete(id, statusIncompatible)
	case cmd.get16(connectQueueID) != q.id:
		q.completeWith(id, statusInvalidConnection, connectQueueID)
	case size < 2 || size > q.depth:
		q.completeWith(id, statusInvalidConnection, connectQueueSize)
	default:
		request := &connectRequest{
			id: id, size: size, data: make(record, connectDataSize),
			keepAlive: time.Duration(cmd.get32(connectKeepAlive)) * time.Millisecond,
		}
		q.fetch(cmd, qpactor.Bytes(request.data), func() { q.finishConnect(request) })
	}
}

// connectRequest is a Connect command that has yet to be answered.
type connectRequest struct {
	id        commandID
	size      int
	keepAlive time.Duration
	data      record
	// waited is how long an older queue has kept it from its id.
	waited time.Duration
}

// finishConnect answers the request. A host may reuse a queue's id before the old queue's end has reached the
// target, as SPDK's does, so a request for an id that is in use is refused only after a wait.
func (q *queue) finishConnect(request *connectRequest) {
	const retryAfter, longestWait = 5 * time.Millisecond, time.Second
	s, result := q.associate(request.data, request.keepAlive)
	if s == statusInvalidQueueID && request.waited < longestWait {
		request.waited += retryAfter
		q.conn.AfterFunc(retryAfter, func() { q.finishConnect(request) })
		return
	}
	if s == statusSuccess {
		q.depth, q.head = request.size, q.head%request.size
	}
	q.completeWith(request.id, s, result)
}

func (q *queue) associate(data record, keepAlive time.Duration) (s status, result uint64) {
	from := host{nqn: data.getName(connectHost), id: [16]byte(data[connectHostID:])}
	subsystem, controllerID := data.getName(connectSubsystem), data.get16(connectControllerID)
	discovery := q.isAdmin() && subsystem == discoveryNQN
	switch {
	case q.controller != nil:
		return statusOutOfSequence, 0
	case subsystem != q.target.nqn && !discovery:
		log.Printf("%v asked for the unknown subsystem %q", q.conn.RemoteAddr(), subsystem)
		return statusInvalidConnection, inConnectData | connectSubsystem
	case from.nqn == "":
		return statusInvalidConnection, inConnectData | connectHost
	case !q.isAdmin():
		return q.joinController(controllerID, from)
	case controllerID != anyController:
		return statusInvalidConnection, inConnectData | connectControllerID
	}
	q.controller = &controller{host: from, discovery: discovery, keepAlive: keepAlive, ioQueues: map[uint16]*qpactor.Conn{}}
	q.target.add(q.controller)
	q.renewKeepAlive()
	log.Printf("controller %d of %s serves %q at %v", q.controller.id, subsystem, from.nqn, q.conn.RemoteAddr())
	return statusSuccess, uint64(q.controller.id)
}

func (q *queue) joinController(id uint16, from host) (s status, result uint64) {
	c := q.target.find(id)
	if c == nil || c.discovery || c.host != from {
		return statusInvalidConnection, inConnectData | connectControllerID
	}
	if s := c.attach(q.id, q.conn); s != statusSuccess {
		return s, 0
	}
	q.controller = c
	q.expectWithin(0)
	return statusSuccess, uint64(id)
}

func (q *queue) renewKeepAlive() {
	if c := q.controller; c.discovery && c.keepAlive == 0 {
		q.expectWithin(discoveryTimeout)
	} else {
		q.expectWithin(c.keepAlive)
	}
}

// property returns the offset that a Property command names, and false if the command has its size wrong.
func (c command) property() (offset uint32, ok bool) {
	offset, eightBytes := c.dword(11), c.record[40] == 1
	return offset, c.record[40] <= 1 && eightBytes == (offset == propertyCapabilities)
}

func (q *queue) getProperty(cmd command) {
	config, state := q.controller.properties()
	offset, ok := cmd.property()
	value, known := map[uint32]uint64{
		propertyCapabilities: capabilities,
		propertyVersion:      version,
		propertyConfig:       uint64(config),
		propertyState:        uint64(state),
	}[offset]
	if !ok || !known {
		q.complete(cmd.id(), statusInvalidField)
		return
	}
	q.completeWith(cmd.id(), statusSuccess, value)
}

func (q *queue) setProperty(cmd command) {
	c, id, config := q.controller, cmd.id(), cmd.dword(12)
	if offset, ok := cmd.property(); !ok || offset != propertyConfig {
		q.complete(id, statusInvalidField)
		return
	}
	c.configure(config)
	if config&configEnable == 0 {
		// A reset drops commands without an answer.
		q.unanswered, q.heldEvents = q.unanswered-q.heldEvents, 0
	}
	if config&configShutdown == 0 || c.discovery {
		c.finishShutdown(statusSuccess)
		q.complete(id, statusSuccess)
		return
	}
	q.afterSync(func(s status) {
		c.finishShutdown(s)
		q.complete(id, s)
	})
}
