package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

var errWrong = errors.New("the store gave wrong bytes")

// client moves blocks between a server and its own memory. If a call's context ends before the call
// does, the server may go on using the call's extents until the rpc.Client is closed.
type client struct {
	calls  *rpc.Client
	memory *memory
}

// put stores the bytes of an extent under a key.
func (c client) put(ctx context.Context, k key, from extent) error {
	request := rpc.Request{Method: opPut, Body: k.appendTo(nil), OfferRights: qpactor.AllowRead}
	if from.length <= maxInMessage {
		request.Body = append(request.Body, c.memory.at(from)...)
	} else {
		request.Offer = []qpactor.Buffer{c.memory.buffer(from)}
	}
	_, err := c.calls.Do(ctx, request)
	return err
}

// get fills an extent with the block of a key. The block must have the extent's length.
func (c client) get(ctx context.Context, k key, into extent) error {
	return c.getMany(ctx, []key{k}, []extent{into})
}

// getMany fills each extent with the block of the key that has the same index, in one call.
func (c client) getMany(ctx context.Context, keys []key, into []extent) error {
	request := rpc.Request{Method: opGet, OfferRights: qpactor.AllowWrite}
	total := 0
	for i, k := range keys {
		request.Body = k.appendTo(request.Body)
		total += into[i].length
	}
	lengthsSize := len(keys) * lengthSize
	replySize := lengthsSize
	inMessage := total <= maxInMessage
	if inMessage {
		replySize += total
	} else {
		for _, e := range into {
			request.Offer = append(request.Offer, c.memory.buffer(e))
		}
	}

	reply, err := c.calls.Do(ctx, request)
	if err != nil {
		return err
	}
	if len(reply) != replySize {
		return fmt.Errorf("%w: a reply of %d bytes", errWrong, len(reply))
	}
	lengths, contents := reply[:lengthsSize], reply[lengthsSize:]
	for i, e := range into {
		length := binary.BigEndian.Uint32(lengths[i*lengthSize:])
		if int(length) != e.length {
			return fmt.Errorf("%w: block %x has %d bytes, and not %d", errWrong, keys[i], length, e.length)
		}
		if inMessage {
			copy(c.memory.at(e), contents)
			contents = contents[e.length:]
		}
	}
	return nil
}
