package main

import (
	"encoding/binary"

	"github.com/rdmaloop/rdmaloop/rpc"
)

const (
	// opPut's request is a key. The block follows it, or is the offer.
	opPut rpc.Method = 1 + iota
	// opGet's request is one key or many. Its reply is the length of each block, in 4
	// bytes. The blocks follow those, or are written to the offer end to end.
	opGet
)

const (
	smallestBlock = 4 << 10
	largestBlock  = 16 << 20
	// largestCarried is the most that a client has travel in the message.
	largestCarried = 16 << 10
	mostKeys       = 1024
	lengthSize     = 4
)

var (
	errNotFound = &rpc.StatusError{Code: 1, Message: "no such block"}
	errFull     = &rpc.StatusError{Code: 2, Message: "the store is full; raise its -capacity"}
	errInvalid  = &rpc.StatusError{Code: 3, Message: "a block has 4 KiB to 16 MiB, a key 8 bytes, and a get 1 to 1,024 keys"}
)

// key names a block.
type key uint64

const keySize = 8

func (k key) appendTo(b []byte) []byte { return binary.BigEndian.AppendUint64(b, uint64(k)) }

func keyAt(b []byte) key { return key(binary.BigEndian.Uint64(b)) }
