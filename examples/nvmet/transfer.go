package main

import "github.com/rdmaloop/rdmaloop/qpactor"

// receiveData fills dst with a command's data, and then calls next. The data either came with the
// command, or has to be READ from the host. If the command describes its data wrongly, receiveData
// completes the command with an error instead.
func (q *queue) receiveData(cmd command, dst qpactor.Buffer, next func()) {
	if cmd.sglKind() == sglInCapsule {
		data, s := cmd.capsuleData(dst.Len())
		if s != statusSuccess {
			q.complete(cmd.id(), s)
			return
		}
		copy(dst.Bytes(), data)
		next()
		return
	}
	host, s := q.useHostMemory(cmd, dst.Len())
	if s != statusSuccess {
		q.complete(cmd.id(), s)
		return
	}
	q.abortOn(q.conn.ReadFunc(dst, host, 0, onSuccess(next)))
}

// completeWithData WRITEs src to the host as a command's data, and completes the command.
func (q *queue) completeWithData(cmd command, src qpactor.Buffer) {
	host, s := q.useHostMemory(cmd, src.Len())
	if s != statusSuccess {
		q.complete(cmd.id(), s)
		return
	}
	// The completion need not wait for the WRITE. A message arrives after the WRITEs that were
	// started before it, and does not arrive at all if one of them fails.
	q.abortOn(q.conn.WriteFunc(host, 0, src, func(error) {}))
	q.complete(cmd.id(), statusSuccess)
}

// useHostMemory returns the host's memory for a command's size bytes of data. If the host has asked
// for it, the command's completion will invalidate the memory's key. A host otherwise invalidates
// the key itself, which is slower.
func (q *queue) useHostMemory(cmd command, size int) (qpactor.Remote, status) {
	host, s := cmd.hostMemory(size)
	canInvalidate := q.keysToInvalidate != nil
	if s == statusSuccess && canInvalidate && cmd.sglKind() == sglKeyedInvalidate {
		q.keysToInvalidate[cmd.id()] = host.Key
	}
	return host, s
}

// onSuccess returns a callback for a READ or WRITE that calls next if it succeeded. A failure needs
// no handling here, because it ends the connection and OnClose reports it.
func onSuccess(next func()) func(error) {
	return func(err error) {
		if err == nil {
			next()
		}
	}
}
