package main

const (
	theNamespace  = 1
	allNamespaces = 0xffffffff

	forceUnitAccess = 1 << 30
)

func (q *queue) executeIO(cmd command) {
	switch op, nsid := cmd.opcode(), cmd.namespaceID(); {
	case op != opFlush && op != opWrite && op != opRead:
		q.complete(cmd.id(), statusInvalidOpcode)
	case op == opFlush && (nsid == theNamespace || nsid == allNamespaces):
		q.flush(cmd.id())
	case nsid != theNamespace:
		q.complete(cmd.id(), statusInvalidNamespace)
	default:
		q.transfer(cmd)
	}
}

func (q *queue) flush(id commandID) {
	q.afterSync(func(s status) { q.complete(id, s) })
}

// transfer executes a read or a write.
func (q *queue) transfer(cmd command) {
	ns, id := q.target.namespace, cmd.id()
	first, count := cmd.get64(40), uint64(cmd.get16(48))+1 // SLBA, NLB
	// These two mean something only once the first two cases have passed.
	offset, size := int(first*blockSize), int(count*blockSize)
	switch {
	case size > maxTransfer:
		q.complete(id, statusInvalidField)
	case first > ns.blocks() || count > ns.blocks()-first:
		q.complete(id, statusOutOfRange)
	case cmd.opcode() == opRead:
		q.deliver(cmd, ns.source(offset, size))
	case cmd.dword(12)&forceUnitAccess != 0:
		q.fetch(cmd, ns.destination(offset, size), func() { q.flush(id) })
	default:
		q.fetch(cmd, ns.destination(offset, size), func() { q.complete(id, statusSuccess) })
	}
}
