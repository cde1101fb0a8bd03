package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

// This file has the format of each message. All integers are big-endian.

// version is the protocol's version. A client sends this one byte as the private data of its dial,
// so the messages on a connection need not repeat it.
const version = 1

const (
	maxKeySize   = 250
	maxValueSize = 1 << 20
	// maxSmallValueSize is the size of the largest value that a reply carries. A client fetches a
	// larger one with a READ.
	maxSmallValueSize = 4 << 10
	maxRequestSize    = requestHeaderSize + maxKeySize + maxValueSize
)

var errMalformed = errors.New("malformed message")

// welcome is the private data with which the server accepts a client. It has the version (1 byte),
// the server's id (8), and the address of the multicast group (0, 4 or 16).
type welcome struct {
	// serverID tells this server's notices from those of other servers that use the same group.
	serverID uint64
	// group is the zero address if the server publishes no notices.
	group netip.Addr
}

const welcomeHeaderSize = 1 + 8

func (w welcome) encode() []byte {
	b := []byte{version}
	b = binary.BigEndian.AppendUint64(b, w.serverID)
	return append(b, w.group.AsSlice()...)
}

func parseWelcome(b []byte) (welcome, error) {
	if len(b) < welcomeHeaderSize || b[0] != version {
		return welcome{}, fmt.Errorf("the peer is not a kv server of version %d", version)
	}
	group, _ := netip.AddrFromSlice(b[welcomeHeaderSize:]) // No bytes give the zero address.
	return welcome{serverID: binary.BigEndian.Uint64(b[1:]), group: group}, nil
}

type opcode byte

const (
	opGet opcode = iota + 1
	opSet
	opDelete
	opStats
	// opRelease ends a lease. It is the only request that has no reply.
	opRelease
)

// request is a message from a client. It has the opcode (1 byte), the key's length (1), the key and
// the value.
type request struct {
	opcode opcode
	key    string
	value  []byte
}

const requestHeaderSize = 1 + 1

func (r request) validate() error {
	if len(r.key) > maxKeySize || len(r.value) > maxValueSize {
		return fmt.Errorf("a key has at most %d bytes and a value %d, not %d and %d",
			maxKeySize, maxValueSize, len(r.key), len(r.value))
	}
	return nil
}

func (r request) encode() []byte {
	b := []byte{byte(r.opcode), byte(len(r.key))}
	b = append(b, r.key...)
	return append(b, r.value...)
}

// parseRequest does not copy the value, which remains a part of b.
func parseRequest(b []byte) (request, error) {
	if len(b) < requestHeaderSize {
		return request{}, errMalformed
	}
	keySize := int(b[1])
	rest := b[requestHeaderSize:]
	if len(rest) < keySize {
		return request{}, errMalformed
	}
	r := request{opcode: opcode(b[0]), key: string(rest[:keySize]), value: rest[keySize:]}
	return r, r.validate()
}

type status byte

const (
	// statusOK means success. The body is the value, if the request has one to return.
	statusOK status = iota + 1
	// statusLeased means that the body is a qpactor.Remote for the value. The client may READ from
	// it until its next request.
	statusLeased
	// statusMissing means that the store has no such key.
	statusMissing
	// statusFailed means that the body is the text of an error.
	statusFailed
)

// reply is a message from the server. It has the status (1 byte), a change number (8) and the body.
type reply struct {
	status status
	// change is the number of the store's last change at the time of a get.
	change uint64
	body   []byte
}

const replyHeaderSize = 1 + 8

func (r reply) encode() []byte {
	b := []byte{byte(r.status)}
	b = binary.BigEndian.AppendUint64(b, r.change)
	return append(b, r.body...)
}

// parseReply does not copy the body, which remains a part of b.
func parseReply(b []byte) (reply, error) {
	if len(b) < replyHeaderSize {
		return reply{}, errMalformed
	}
	r := reply{status: status(b[0]), change: binary.BigEndian.Uint64(b[1:]), body: b[replyHeaderSize:]}
	if r.status < statusOK || r.status > statusFailed {
		return reply{}, errMalformed
	}
	return r, nil
}

// notice is the datagram with which the server announces its last change. It has the version
// (1 byte), the server's id (8), the change's number (8), and the key that changed.
type notice struct {
	serverID uint64
	change   uint64
	key      string
}

const noticeHeaderSize = 1 + 8 + 8

func (n notice) encode() []byte {
	b := []byte{version}
	b = binary.BigEndian.AppendUint64(b, n.serverID)
	b = binary.BigEndian.AppendUint64(b, n.change)
	return append(b, n.key...)
}

func parseNotice(b []byte) (_ notice, ok bool) {
	if len(b) < noticeHeaderSize || b[0] != version {
		return notice{}, false
	}
	return notice{
		serverID: binary.BigEndian.Uint64(b[1:]),
		change:   binary.BigEndian.Uint64(b[9:]),
		key:      string(b[noticeHeaderSize:]),
	}, true
}
