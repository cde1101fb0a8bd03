package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// client moves blocks between a store and its own memory. After a call that
// its context ended, the server may use the extents until the rpc.Client is closed.
type client struct {
	calls  *rpc.Client
	memory *memory
}

func (c client) put(ctx context.Context, k key, from extent) error {
	request := rpc.Request{Method: opPut, Body: k.appendTo(nil), OfferRights: qpactor.AllowRead}
	if from.length <= largestCarried {
		request.Body = append(request.Body, c.memory.at(from)...)
	} else {
		request.Offer = []qpactor.Buffer{c.memory.buffer(from)}
	}
	_, err := c.calls.Do(ctx, request)
	return err
}

func (c client) get(ctx context.Context, k key, into extent) error {
	return c.getMany(ctx, []key{k}, []extent{into})
}

// getMany fills each extent with the block of its key, which must have that length.
func (c client) getMany(ctx context.Context, keys []key, into []extent) error {
	request, total := rpc.Request{Method: opGet, OfferRights: qpactor.AllowWrite}, 0
	for i, k := range keys {
		request.Body, request.Offer = k.appendTo(request.Body), append(request.Offer, c.memory.buffer(into[i]))
		total += into[i].length
	}
	carried := 0
	if total <= largestCarried {
		request.Offer, carried = nil, total
	}
	reply, err := c.calls.Do(ctx, request)
	if err != nil {
		return err
	}
	if len(reply) != len(keys)*lengthSize+carried {
		return fmt.Errorf("%w: a reply of %d bytes", errWrong, len(reply))
	}
	data := reply[len(keys)*lengthSize:]
	for i, e := range into {
		if length := binary.BigEndian.Uint32(reply[i*lengthSize:]); int(length) != e.length {
			return fmt.Errorf("%w: block %x has %d bytes, and not %d", errWrong, keys[i], length, e.length)
		}
		data = data[copy(c.memory.at(e), data):]
	}
	return nil
}
