package main

import (
	"encoding/binary"

	"github.com/rdmaloop/rdmaloop/rpc"
)

const (
	// opPut stores a block. The request is the key. The block either follows the key, or is in the
	// memory that the call offers.
	opPut rpc.Method = 1 + iota
	// opGet returns blocks. The request is one key or many, and the reply has the length of each
	// block. The blocks either follow those lengths, or are written end to end to the memory that
	// the call offers.
	opGet
)

const (
	minBlockSize = 4 << 10
	maxBlockSize = 16 << 20
	// maxInMessage is the most bytes of blocks that a client moves in a message. For more than
	// that, it offers its memory.
	maxInMessage = 16 << 10
	// maxKeys is the most keys in one get.
	maxKeys = 1024
	// lengthSize is the size of each length in the reply to a get. Lengths and keys are big-endian.
	lengthSize = 4
)

func validBlockSize(size int) bool { return size >= minBlockSize && size <= maxBlockSize }

var (
	errNotFound = &rpc.StatusError{Code: 1, Message: "no such block"}
	errFull     = &rpc.StatusError{Code: 2, Message: "the store is full; raise its -capacity"}
	errInvalid  = &rpc.StatusError{
		Code:    3,
		Message: "a block has 4 KiB to 16 MiB, a key 8 bytes, and a get 1 to 1,024 keys",
	}
)

// key names a block.
type key uint64

const keySize = 8

func (k key) appendTo(b []byte) []byte { return binary.BigEndian.AppendUint64(b, uint64(k)) }

// keyAt returns the key at the start of b.
func keyAt(b []byte) key { return key(binary.BigEndian.Uint64(b)) }
