package main

import (
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

const maxHeldEvents = 4

// What Identify can be asked for.
const (
	identifyNamespace     = 0
	identifyController    = 1
	identifyNamespaceList = 2
	identifyNamespaceIDs  = 3
	identifyCommandSet    = 6
)

const (
	logErrors    = 0x01
	logHealth    = 0x02
	logFirmware  = 0x03
	logDiscovery = 0x70
)

const (
	featureWriteCache  = 0x06
	featureQueues      = 0x07
	featureEventConfig = 0x0b
	featureKeepAlive   = 0x0f
)

func (q *queue) executeAdmin(cmd command) {
	if config, _ := q.controller.properties(); !isRunning(config) && cmd.opcode() != opKeepAlive {
		q.complete(cmd.id(), statusOutOfSequence)
		return
	}
	switch cmd.opcode() {
	case opKeepAlive:
		q.renewKeepAlive()
		q.complete(cmd.id(), statusSuccess)
	case opIdentify:
		q.identify(cmd)
	case opGetLogPage:
		q.getLogPage(cmd)
	case opGetFeatures:
		q.getFeature(cmd)
	case opSetFeatures:
		q.setFeature(cmd)
	case opAsyncEvent:
		q.holdEvent(cmd.id())
	case opAbort:
		const notAborted = 1
		q.completeWith(cmd.id(), statusSuccess, notAborted)
	default:
		q.complete(cmd.id(), statusInvalidOpcode)
	}
}

// holdEvent leaves the request unanswered, since nothing ever changes here.
func (q *queue) holdEvent(id commandID) {
	if q.heldEvents == maxHeldEvents {
		q.complete(id, statusTooManyEvents)
		return
	}
	q.heldEvents++
}

func (q *queue) identify(cmd command) {
	page, s := make(record, identifySize), statusSuccess
	switch what, nsid := cmd.record[40], cmd.namespaceID(); {
	case what == identifyController:
		q.target.describeController(page, q.controller)
	case q.controller.discovery:
		s = statusInvalidField
	case what == identifyCommandSet:
		// Zeros say that the command set adds no limits.
	case what == identifyNamespaceList:
		if nsid < theNamespace {
			page.put32(0, theNamespace)
		}
	case what != identifyNamespace && what != identifyNamespaceIDs:
		s = statusInvalidField
	case nsid != theNamespace:
		s = statusInvalidNamespace
	case what == identifyNamespace:
		q.target.namespace.describe(page)
	default:
		q.target.namespace.describeIDs(page)
	}
	if s != statusSuccess {
		q.complete(cmd.id(), s)
		return
	}
	q.deliver(cmd, qpactor.Bytes(page))
}

// zeros is what a host reads past the end of a log.
var zeros [maxTransfer]byte

func (q *queue) getLogPage(cmd command) {
	id, page := cmd.id(), q.logPage(cmd.record[40])
	size, offset := 4*(uint64(cmd.get32(42))+1), cmd.get64(48) // NUMD, LPO
	host, s := cmd.hostMemory(int(size))
	switch {
	case page == nil:
		q.complete(id, statusInvalidLogPage)
	case size > maxTransfer || offset > uint64(len(page)) || offset%4 != 0:
		q.complete(id, statusInvalidField)
	case s != statusSuccess:
		q.complete(id, s)
	default:
		part := page[offset:min(offset+size, uint64(len(page)))]
		q.check(q.conn.WriteBatchFunc([]qpactor.Segment{
			{Local: qpactor.Bytes(part), Remote: host},
			{Local: qpactor.Bytes(zeros[:int(size)-len(part)]), Remote: host, Offset: uint64(len(part))},
		}, onSuccess(func() { q.complete(id, statusSuccess) })))
	}
}

// logPage returns nil for a log that the queue's controller does not keep.
func (q *queue) logPage(which uint8) record {
	if q.controller.discovery != (which == logDiscovery) {
		return nil
	}
	switch which {
	case logDiscovery:
		return q.target.discoveryLog(q.conn.LocalAddr())
	case logErrors:
		return make(record, 64)
	case logHealth:
		return q.target.namespace.healthLog()
	case logFirmware:
		return firmwareLog()
	}
	return nil
}

func (q *queue) getFeature(cmd command) {
	var value uint64
	switch c := q.controller; cmd.record[40] {
	case featureWriteCache:
		value = uint64(q.target.namespace.writeCache())
	case featureQueues:
		value = q.target.queueCounts()
	case featureEventConfig:
		value = uint64(c.eventConfig)
	case featureKeepAlive:
		value = uint64(c.keepAlive.Milliseconds())
	default:
		q.complete(cmd.id(), statusInvalidField)
		return
	}
	q.completeWith(cmd.id(), statusSuccess, value)
}

func (q *queue) setFeature(cmd command) {
	switch c, value := q.controller, cmd.dword(11); cmd.record[40] {
	case featureQueues:
		// The host takes the lower of what it asked for and what it gets.
		q.completeWith(cmd.id(), statusSuccess, q.target.queueCounts())
	case featureEventConfig:
		c.eventConfig = value
		q.complete(cmd.id(), statusSuccess)
	case featureKeepAlive:
		c.keepAlive = time.Duration(value) * time.Millisecond
		q.renewKeepAlive()
		q.complete(cmd.id(), statusSuccess)
	default:
		q.complete(cmd.id(), statusInvalidField)
	}
}

// queueCounts returns the numbers of submission and of completion queues, each less one.
func (t *target) queueCounts() uint64 {
	last := uint64(t.ioQueues - 1)
	return last<<16 | last
}
