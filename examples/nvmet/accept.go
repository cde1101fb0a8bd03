package main

import (
	"log"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// privateDataSize is the size of the private data in a host's request, and in the acceptance.
const privateDataSize = 32

// refusal is the reason that the target gives when it rejects the RDMA connection for a queue.
type refusal uint16

const (
	refusedLength      refusal = 1
	refusedFormat      refusal = 2
	refusedQueueID     refusal = 3
	refusedReceiveSize refusal = 4
	refusedSendSize    refusal = 5
	refusedNoResources refusal = 6
)

// listen serves hosts until the loops shut down.
func (t *target) listen(loops *loop.Group, address string) (*qpactor.Listener, error) {
	config := qpactor.Config{Raw: true, MaxConns: maxConnections, RefusalData: rejectData(refusedNoResources)}
	return qpactor.ListenGroup(loops, address, config, qpactor.Handler{OnRequest: t.onRequest})
}

// onRequest answers a host's request for a connection, which will carry one queue. Each queue has
// its own depth, so AcceptWith gives each connection its own settings.
func (t *target) onRequest(r *qpactor.Request) {
	q, why := t.newQueue(r.PrivateData())
	if q == nil {
		_ = r.Reject(rejectData(why)) // Reject fails only if the host has gone.
		return
	}
	options := qpactor.AcceptOptions{PrivateData: acceptData(q.depth), Config: q.config(), Handler: q.handler()}
	if _, err := r.AcceptWith(options); err != nil {
		log.Print(err)
		_ = r.Reject(rejectData(refusedNoResources))
	}
}

// newQueue returns the queue that a request's private data asks for, or nil and the reason.
func (t *target) newQueue(request record) (*queue, refusal) {
	if len(request) < privateDataSize {
		return nil, refusedLength
	}
	format := request.get16(0)         // RECFMT
	id := request.get16(2)             // QID
	hostReceives := request.get16(4)   // HRQSIZE
	depth := int(request.get16(6)) + 1 // HSQSIZE, which counts from 0
	maxDepth := ioDepth
	if id == adminQueueID {
		maxDepth = adminDepth
	}
	switch {
	case format != 0:
		return nil, refusedFormat
	case id > t.maxIOQueues:
		return nil, refusedQueueID
	case hostReceives == 0:
		return nil, refusedReceiveSize
	case depth < minDepth || depth > maxDepth:
		return nil, refusedSendSize
	default:
		return &queue{target: t, id: id, depth: depth}, 0
	}
}

func acceptData(depth int) []byte {
	data := make(record, privateDataSize)
	data.put16(2, uint16(depth)) // CRQSIZE
	return data
}

func rejectData(why refusal) []byte {
	data := make(record, 4)
	data.put16(2, uint16(why)) // STS
	return data
}
