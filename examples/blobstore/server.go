package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const shutdownTimeout = 10 * time.Second

// server serves a store at one address.
type server struct {
	memory   *memory
	calls    *rpc.Server
	listener *qpactor.Listener
}

func startServer(l *loop.Loop, address string, capacity int) (*server, error) {
	memory, err := mapMemory(l, capacity)
	if err != nil {
		return nil, fmt.Errorf("%w; or lower -capacity", err)
	}
	calls, err := rpc.NewServer(rpc.ServerConfig{})
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	handleCalls(calls, newStore(memory))
	listener, err := calls.Listen(l, address)
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	fmt.Println("listening on", listener.Addr())
	return &server{memory: memory, calls: calls, listener: listener}, nil
}

// shutdown lets the calls under way finish, and then frees the store's memory.
func (s *server) shutdown() error {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	if err := s.calls.Shutdown(ctx); err != nil {
		// Handlers may still be using the memory, so it must stay mapped.
		return err
	}
	return s.memory.Close()
}

// handleCalls has an RPC server answer puts and gets from the store.
func handleCalls(calls *rpc.Server, s *store) {
	calls.Handle(opPut, func(_ context.Context, call *rpc.Call) { failOn(call, servePut(s, call)) })
	calls.Handle(opGet, func(_ context.Context, call *rpc.Call) { failOn(call, serveGet(s, call)) })
}

func failOn(call *rpc.Call, err error) {
	if err != nil {
		_ = call.Fail(err) // If it was the reply that failed, there is nobody left to tell.
	}
}

func servePut(s *store, call *rpc.Call) error {
	if len(call.Body) < keySize {
		return errInvalid
	}
	inMessage := call.Body[keySize:]
	size := max(len(inMessage), call.Offered())
	if !validBlockSize(size) {
		return errInvalid
	}
	b := s.allocate(size)
	if b == nil {
		return errFull
	}
	if len(inMessage) == size {
		copy(s.memory.at(b.extent), inMessage)
	} else if err := call.ReadOffer(0, s.memory.buffer(b.extent)); err != nil {
		s.release(b)
		return err
	}
	s.replace(keyAt(call.Body), b)
	return call.Reply(nil)
}

func serveGet(s *store, call *rpc.Call) error {
	keys, err := parseKeys(call.Body)
	if err != nil {
		return err
	}
	found, err := s.hold(keys)
	if err != nil {
		return err
	}
	var lengths []byte
	var contents []qpactor.Buffer
	for _, b := range found {
		lengths = binary.BigEndian.AppendUint32(lengths, uint32(b.length))
		contents = append(contents, s.memory.buffer(b.extent))
	}

	if call.Offered() == 0 {
		// The reply is sent from the blocks themselves, so they stay held until the library is
		// done with them.
		parts := slices.Insert(contents, 0, qpactor.Bytes(lengths))
		return call.ReplyParts(parts, func() { s.release(found...) })
	}
	err = call.WriteOffer(0, contents...)
	s.release(found...)
	if err != nil {
		return err
	}
	return call.Reply(lengths)
}

func parseKeys(body []byte) ([]key, error) {
	if len(body) == 0 || len(body)%keySize != 0 || len(body) > maxKeys*keySize {
		return nil, errInvalid
	}
	var keys []key
	for encoded := range slices.Chunk(body, keySize) {
		keys = append(keys, keyAt(encoded))
	}
	return keys, nil
}
