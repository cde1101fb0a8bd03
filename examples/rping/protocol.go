package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"strconv"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The sizes of ping that the C tool allows.
const (
	minPingSize = 23
	maxPingSize = math.MaxUint16
)

// messageSize is the size of every SEND. A message from the client describes a region: its address
// (8 bytes), its key (4) and its length (4), all big-endian. A message from the server only means
// "go ahead", and its bytes do not matter.
const messageSize = 16

func checkLength(message []byte) error {
	if len(message) != messageSize {
		return fmt.Errorf("a message of %d bytes came, and rping's have %d", len(message), messageSize)
	}
	return nil
}

func encodeRemote(r qpactor.Remote) []byte {
	message := make([]byte, messageSize)
	binary.BigEndian.PutUint64(message[0:], r.Addr)
	binary.BigEndian.PutUint32(message[8:], r.Key)
	binary.BigEndian.PutUint32(message[12:], uint32(r.Length))
	return message
}

// decodeRemote reads a client's message. The message does not say what the region allows, so the
// caller passes the rights that it expects.
func decodeRemote(message []byte, rights qpactor.Rights) (qpactor.Remote, error) {
	if err := checkLength(message); err != nil {
		return qpactor.Remote{}, err
	}
	r := qpactor.Remote{
		Addr:   binary.BigEndian.Uint64(message[0:]),
		Key:    binary.BigEndian.Uint32(message[8:]),
		Length: uint64(binary.BigEndian.Uint32(message[12:])),
		Rights: rights,
	}
	if r.Length == 0 || r.Length > maxPingSize {
		return r, fmt.Errorf("the client offers %d bytes, and a ping has from 1 to %d", r.Length, maxPingSize)
	}
	return r, nil
}

// fillPing writes the text that the C tool sends in a round: the round's number, then the
// characters from A to z over and over, then a NUL. Each round starts one character later.
func fillPing(ping []byte, round int) {
	const characters = 'z' - 'A' + 1
	n := copy(ping, fmt.Sprintf("rdma-ping-%d: ", round))
	rest := ping[n:]
	for i := range rest {
		rest[i] = byte('A' + (round+i)%characters)
	}
	ping[len(ping)-1] = 0
}

// printable returns a ping's text up to its NUL. The text comes from the peer, so it is quoted if
// it has any byte that a terminal might act on.
func printable(ping []byte) string {
	text, _, _ := bytes.Cut(ping, []byte{0})
	if bytes.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		return strconv.QuoteToASCII(string(text))
	}
	return string(text)
}
