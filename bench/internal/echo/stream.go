package echo

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
)

// MessageSize is the length of every message of a [Stream].
const MessageSize = 64

// Stream makes one connection's messages and checks their echoes. One goroutine
// at a time may use it, and any may read its counts.
type Stream struct {
	ID             uint32
	Sent, Received atomic.Uint32
	scratch        [MessageSize]byte
}

// message fills the scratch buffer with bytes that differ for each connection, number and word.
func (s *Stream) message(number uint32) []byte {
	const step = 0x9e3779b97f4a7c15 // Any large odd number would do.
	word := uint64(s.ID)<<32 | uint64(number)
	for at := 0; at < MessageSize; at += 8 {
		binary.LittleEndian.PutUint64(s.scratch[at:], word)
		word += step
	}
	return s.scratch[:]
}

// Next returns the next message, which is valid until the next call of any method.
func (s *Stream) Next() []byte { return s.message(s.Sent.Add(1) - 1) }

// Check fails unless data is the oldest message that has not come back. The caller then adds one to
// Received.
func (s *Stream) Check(data []byte) error {
	number := s.Received.Load()
	if string(data) != string(s.message(number)) || number == s.Sent.Load() {
		return fmt.Errorf("connection %d got %q for the echo of message %d", s.ID, data, number)
	}
	return nil
}
