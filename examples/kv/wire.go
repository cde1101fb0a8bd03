package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

// Integers are big-endian. A dial's private data is the version, which then holds for the connection.
const version = 1

const (
	maxKey     = 250
	maxValue   = 1 << 20
	maxSmall   = 4 << 10 // Larger values are fetched with READ.
	maxRequest = 2 + maxKey + maxValue
)

var errMalformed = errors.New("malformed message")

// welcome is the acceptance's private data: the version (1), the server's id (8), and the group (0, 4 or 16).
type welcome struct {
	server uint64     // Tells this server's notices from those of others in the group.
	group  netip.Addr // Zero if the server publishes none.
}

func (w welcome) encode() []byte {
	return append(binary.BigEndian.AppendUint64([]byte{version}, w.server), w.group.AsSlice()...)
}

func parseWelcome(b []byte) (welcome, error) {
	if len(b) < 9 || b[0] != version {
		return welcome{}, fmt.Errorf("the peer is not a kv server of version %d", version)
	}
	group, _ := netip.AddrFromSlice(b[9:])
	return welcome{binary.BigEndian.Uint64(b[1:]), group}, nil
}

type op byte

const (
	opGet op = iota + 1
	opSet
	opDelete
	opStats
	opRelease // Ends a lease, and has no reply.
)

// request is the op (1), the key's length (1), the key and the value.
type request struct {
	op    op
	key   string
	value []byte
}

func (r request) check() error {
	if len(r.key) > maxKey || len(r.value) > maxValue {
		return fmt.Errorf("a key has at most %d bytes and a value %d, not %d and %d", maxKey, maxValue, len(r.key), len(r.value))
	}
	return nil
}

func (r request) encode() []byte {
	return append(append([]byte{byte(r.op), byte(len(r.key))}, r.key...), r.value...)
}

// parseRequest leaves the value in b.
func parseRequest(b []byte) (request, error) {
	if len(b) < 2 || len(b) < 2+int(b[1]) {
		return request{}, errMalformed
	}
	end := 2 + int(b[1])
	r := request{op(b[0]), string(b[2:end]), b[end:]}
	return r, r.check()
}

type status byte

const (
	statusOK     status = iota + 1 // The body is the value, if there is one.
	statusLeased                   // The body is a qpactor.Remote, good until the next request.
	statusMissing
	statusFailed // The body says why.
)

// reply is the status (1), the number of the last change that a get saw (8), and the body.
type reply struct {
	status status
	change uint64
	body   []byte
}

func (r reply) encode() []byte {
	return append(binary.BigEndian.AppendUint64([]byte{byte(r.status)}, r.change), r.body...)
}

// parseReply leaves the body in b.
func parseReply(b []byte) (reply, error) {
	if len(b) < 9 || status(b[0]) < statusOK || status(b[0]) > statusFailed {
		return reply{}, errMalformed
	}
	return reply{status(b[0]), binary.BigEndian.Uint64(b[1:]), b[9:]}, nil
}

// notice is a datagram: the version (1), the server's id (8), the number of its last change (8), and that change's key.
type notice struct {
	server, change uint64
	key            string
}

func (n notice) encode() []byte {
	b := binary.BigEndian.AppendUint64([]byte{version}, n.server)
	return append(binary.BigEndian.AppendUint64(b, n.change), n.key...)
}

func parseNotice(b []byte) (n notice, ok bool) {
	if len(b) < 17 || b[0] != version {
		return notice{}, false
	}
	return notice{binary.BigEndian.Uint64(b[1:]), binary.BigEndian.Uint64(b[9:]), string(b[17:])}, true
}
