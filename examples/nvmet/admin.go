package main

import "time"

// maxHeldEvents is the most requests for asynchronous events that a host may have waiting.
const maxHeldEvents = 4

// discoveryTimeout ends a discovery controller whose host has asked for no keep-alive.
const discoveryTimeout = 2 * time.Minute

// The features that a host can get. It can also set each of them but featureWriteCache.
const (
	featureWriteCache  = 0x06
	featureQueues      = 0x07
	featureEventConfig = 0x0b
	featureKeepAlive   = 0x0f
)

func (q *queue) executeAdmin(cmd command) {
	config, _ := q.controller.properties()
	if !isRunning(config) && cmd.opcode() != opKeepAlive {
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

// renewKeepAlive restarts the time within which the host must send its next Keep Alive.
func (q *queue) renewKeepAlive() {
	timeout := q.controller.keepAlive
	if timeout == noDeadline && q.controller.discovery {
		timeout = discoveryTimeout
	}
	q.setDeadline(timeout)
}

// holdEvent leaves a request for an asynchronous event unanswered. This target has no events to
// report, so the request waits until a reset or the controller's end.
func (q *queue) holdEvent(id commandID) {
	if q.heldEvents == maxHeldEvents {
		q.complete(id, statusTooManyEvents)
		return
	}
	q.heldEvents++
}

func (q *queue) getFeature(cmd command) {
	var value uint64
	switch cmd.selector() {
	case featureWriteCache:
		value = uint64(q.target.namespace.writeCache())
	case featureQueues:
		value = q.target.queueCounts()
	case featureEventConfig:
		value = uint64(q.controller.eventConfig)
	case featureKeepAlive:
		value = uint64(q.controller.keepAlive.Milliseconds())
	default:
		q.complete(cmd.id(), statusInvalidField)
		return
	}
	q.completeWith(cmd.id(), statusSuccess, value)
}

func (q *queue) setFeature(cmd command) {
	value := cmd.dword(11)
	switch cmd.selector() {
	case featureQueues:
		// The target always offers its maximum. The host uses no more queues than it asked for.
		q.completeWith(cmd.id(), statusSuccess, q.target.queueCounts())
	case featureEventConfig:
		q.controller.eventConfig = value
		q.complete(cmd.id(), statusSuccess)
	case featureKeepAlive:
		q.controller.keepAlive = time.Duration(value) * time.Millisecond
		q.renewKeepAlive()
		q.complete(cmd.id(), statusSuccess)
	default:
		q.complete(cmd.id(), statusInvalidField)
	}
}

// queueCounts returns the value of featureQueues. It has the numbers of submission queues and of
// completion queues, in 16 bits each. Both count from 0.
func (t *target) queueCounts() uint64 {
	count := uint64(t.maxIOQueues - 1)
	return count<<16 | count
}
