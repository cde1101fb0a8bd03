package main

import (
	"log"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The offsets of the fields in a Connect command.
const (
	connectFormat    = 40
	connectQueueID   = 42
	connectQueueSize = 44
	connectKeepAlive = 48
)

// The offsets of the fields in a Connect command's data, and the size of that data.
const (
	connectHostID       = 0
	connectControllerID = 16
	connectSubsystem    = 256
	connectHost         = 512
	connectDataSize     = 1024
)

const (
	// The result of a Connect that fails with statusInvalidConnection is the offset of the bad
	// field. The bit inConnectData says that this field is in the data, and not in the command.
	inConnectData = 1 << 16
	// anyController is the controller id with which an admin queue asks for a new controller.
	anyController = 0xffff
)

// connectRequest is a Connect command that has yet to be answered.
type connectRequest struct {
	id        commandID
	depth     int
	keepAlive time.Duration
	data      record
	// waited is how long the request has waited for an older queue with the same id to end.
	waited time.Duration
}

// connect executes a Connect command, which ties the queue to a controller.
func (q *queue) connect(cmd command) {
	id := cmd.id()
	depth := int(cmd.get16(connectQueueSize)) + 1 // The field counts from 0.
	switch {
	case cmd.get16(connectFormat) != 0:
		q.complete(id, statusIncompatible)
	case cmd.get16(connectQueueID) != q.id:
		q.completeWith(id, statusInvalidConnection, connectQueueID)
	case depth < minDepth || depth > q.depth:
		q.completeWith(id, statusInvalidConnection, connectQueueSize)
	default:
		request := &connectRequest{
			id:        id,
			depth:     depth,
			keepAlive: time.Duration(cmd.get32(connectKeepAlive)) * time.Millisecond,
			data:      make(record, connectDataSize),
		}
		q.receiveData(cmd, qpactor.Bytes(request.data), func() { q.finishConnect(request) })
	}
}

// finishConnect answers a request whose data has come.
func (q *queue) finishConnect(request *connectRequest) {
	const retryInterval, maxWait = 5 * time.Millisecond, time.Second
	s, result := q.associate(request)
	// SPDK's host reuses a queue's id before the target has seen the old queue end. A request for
	// an id that is in use therefore waits a while before it is refused.
	if s == statusInvalidQueueID && request.waited < maxWait {
		request.waited += retryInterval
		q.conn.AfterFunc(retryInterval, func() { q.finishConnect(request) })
		return
	}
	if s == statusSuccess {
		q.depth = request.depth
		q.head %= q.depth
	}
	q.completeWith(request.id, s, result)
}

// associate gives an admin queue a new controller, and joins an I/O queue to its host's controller.
// It returns the status and the result of the Connect command.
func (q *queue) associate(request *connectRequest) (s status, result uint64) {
	data := request.data
	host := hostIdentity{nqn: data.getName(connectHost), id: [16]byte(data[connectHostID:])}
	subsystem := data.getName(connectSubsystem)
	controllerID := data.get16(connectControllerID)
	discovery := q.isAdmin() && subsystem == discoveryNQN
	switch {
	case q.controller != nil:
		return statusOutOfSequence, 0
	case subsystem != q.target.nqn && !discovery:
		log.Printf("%v asked for the unknown subsystem %q", q.conn.RemoteAddr(), subsystem)
		return statusInvalidConnection, inConnectData | connectSubsystem
	case host.nqn == "":
		return statusInvalidConnection, inConnectData | connectHost
	case !q.isAdmin():
		return q.joinController(controllerID, host)
	case controllerID != anyController:
		return statusInvalidConnection, inConnectData | connectControllerID
	}
	q.controller = &controller{
		host:      host,
		discovery: discovery,
		keepAlive: request.keepAlive,
		ioQueues:  map[uint16]*qpactor.Conn{},
	}
	q.target.addController(q.controller)
	q.renewKeepAlive()
	log.Printf("controller %d of %s serves %q at %v", q.controller.id, subsystem, host.nqn, q.conn.RemoteAddr())
	return statusSuccess, uint64(q.controller.id)
}

func (q *queue) joinController(id uint16, host hostIdentity) (s status, result uint64) {
	c := q.target.findController(id)
	if c == nil || c.discovery || c.host != host {
		return statusInvalidConnection, inConnectData | connectControllerID
	}
	if s := c.attach(q.id, q.conn); s != statusSuccess {
		return s, 0
	}
	q.controller = c
	// From here on, the admin queue's keep-alives show that the host is there.
	q.setDeadline(noDeadline)
	return statusSuccess, uint64(id)
}
