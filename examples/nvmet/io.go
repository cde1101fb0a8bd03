package main

// The namespace ids that an I/O command may name.
const (
	onlyNamespace = 1
	allNamespaces = 0xffffffff
)

// forceUnitAccess is the bit FUA in CDW12. It asks that a write be durable before it completes.
const forceUnitAccess = 1 << 30

func (q *queue) executeIO(cmd command) {
	switch cmd.opcode() {
	case opRead, opWrite:
		q.readOrWrite(cmd)
	case opFlush:
		q.flush(cmd)
	default:
		q.complete(cmd.id(), statusInvalidOpcode)
	}
}

func (q *queue) readOrWrite(cmd command) {
	ns := q.target.namespace
	// The closures below keep the id, because the command is valid only until OnMessage returns.
	id := cmd.id()
	offset, size, s := byteRange(cmd, ns)
	switch {
	case s != statusSuccess:
		q.complete(id, s)
	case cmd.opcode() == opRead:
		q.completeWithData(cmd, ns.source(offset, size))
	case cmd.dword(12)&forceUnitAccess != 0:
		q.receiveData(cmd, ns.destination(offset, size), func() { q.completeAfterSync(id) })
	default:
		q.receiveData(cmd, ns.destination(offset, size), func() { q.complete(id, statusSuccess) })
	}
}

// byteRange checks the blocks that a read or a write names, and returns their place in ns.
func byteRange(cmd command, ns *namespace) (offset, size int, s status) {
	first := cmd.get64(40)             // SLBA
	count := uint64(cmd.get16(48)) + 1 // NLB, which counts from 0
	switch {
	case cmd.namespaceID() != onlyNamespace:
		return 0, 0, statusInvalidNamespace
	case count*blockSize > maxTransfer:
		return 0, 0, statusInvalidField
	case first > ns.blocks() || count > ns.blocks()-first:
		return 0, 0, statusOutOfRange
	default:
		return int(first * blockSize), int(count * blockSize), statusSuccess
	}
}

func (q *queue) flush(cmd command) {
	namespaceID := cmd.namespaceID()
	if namespaceID != onlyNamespace && namespaceID != allNamespaces {
		q.complete(cmd.id(), statusInvalidNamespace)
		return
	}
	q.completeAfterSync(cmd.id())
}

func (q *queue) completeAfterSync(id commandID) {
	q.afterSync(func(s status) { q.complete(id, s) })
}

// afterSync makes all that has been written so far durable. It then calls next with the outcome, as
// one of the queue's callbacks.
func (q *queue) afterSync(next func(status)) {
	q.target.namespace.syncer.request(func(err error) {
		s := statusSuccess
		if err != nil {
			s = statusWriteFault
		}
		q.abortOn(q.conn.Do(func() { next(s) }))
	})
}
