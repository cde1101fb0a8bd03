package main

import (
	"bytes"
	"encoding/binary"
	"strings"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The offsets and the names in capitals, here and in the other files, are those of the NVMe specifications.

// record is one of NVMe's little-endian structures.
type record []byte

func (r record) get16(at int) uint16 { return binary.LittleEndian.Uint16(r[at:]) }
func (r record) get32(at int) uint32 { return binary.LittleEndian.Uint32(r[at:]) }
func (r record) get64(at int) uint64 { return binary.LittleEndian.Uint64(r[at:]) }

func (r record) put16(at int, v uint16) { binary.LittleEndian.PutUint16(r[at:], v) }
func (r record) put32(at int, v uint32) { binary.LittleEndian.PutUint32(r[at:], v) }
func (r record) put64(at int, v uint64) { binary.LittleEndian.PutUint64(r[at:], v) }

// putText fills a field of ASCII, which is padded with spaces.
func (r record) putText(at, size int, text string) {
	copy(r[at:at+size], text+strings.Repeat(" ", size))
}

// getName returns an NQN, or "" if its field holds none that ends in time.
func (r record) getName(at int) string {
	name, _, ended := bytes.Cut(r[at:at+maxNameSize+1], []byte{0})
	if !ended {
		return ""
	}
	return string(name)
}

const (
	commandSize    = 64
	completionSize = 16
	maxNameSize    = 223
)

// status is a completion's status field: the code, and above it the code's type.
type status uint16

const (
	statusSuccess           status = 0x000
	statusInvalidOpcode     status = 0x001
	statusInvalidField      status = 0x002
	statusInvalidNamespace  status = 0x00b
	statusOutOfSequence     status = 0x00c
	statusInvalidSGLLength  status = 0x00f
	statusInvalidSGLType    status = 0x011
	statusInvalidSGLOffset  status = 0x016
	statusOutOfRange        status = 0x080
	statusInvalidQueueID    status = 0x101
	statusTooManyEvents     status = 0x105
	statusInvalidLogPage    status = 0x109
	statusIncompatible      status = 0x180
	statusInvalidConnection status = 0x182
	statusWriteFault        status = 0x280

	doNotRetry status = 0x4000
)

type opcode uint8

const (
	opFlush opcode = 0x00
	opWrite opcode = 0x01
	opRead  opcode = 0x02

	opGetLogPage  opcode = 0x02
	opIdentify    opcode = 0x06
	opAbort       opcode = 0x08
	opSetFeatures opcode = 0x09
	opGetFeatures opcode = 0x0a
	opAsyncEvent  opcode = 0x0c
	opKeepAlive   opcode = 0x18

	opFabrics opcode = 0x7f
)

// commandID pairs a completion with its command.
type commandID uint16

// command is a capsule of at least commandSize bytes. Like any message, it is only lent to OnMessage.
type command struct{ record }

func (c command) opcode() opcode      { return opcode(c.record[0]) }
func (c command) id() commandID       { return commandID(c.get16(2)) }
func (c command) namespaceID() uint32 { return c.get32(4) }

// dword returns CDW10 to CDW15 by their numbers.
func (c command) dword(n int) uint32 { return c.get32(4 * n) }

// hasPlainFlags reports whether the command uses SGLs, as all must on a fabric, and is not fused.
func (c command) hasPlainFlags() bool { return c.record[1] == 0x40 }

// The kinds of SGL descriptor, which says where a command's data is.
const (
	sglInCapsule       = 0x01
	sglKeyed           = 0x40
	sglKeyedInvalidate = 0x4f
)

func (c command) sglKind() uint8 { return c.record[39] }

// hostMemory returns the memory that the host has opened for the command's size bytes of data.
func (c command) hostMemory(size int) (qpactor.Remote, status) {
	if kind := c.sglKind(); kind != sglKeyed && kind != sglKeyedInvalidate {
		return qpactor.Remote{}, statusInvalidSGLType
	}
	host := qpactor.Remote{
		Addr:   c.get64(24),
		Length: uint64(c.get32(32) & 0xffffff),
		Key:    c.get32(35),
		Rights: qpactor.AllowRead | qpactor.AllowWrite,
	}
	if host.Length != uint64(size) || host.Addr+host.Length < host.Addr {
		return qpactor.Remote{}, statusInvalidSGLLength
	}
	return host, statusSuccess
}

// capsuleData returns the size bytes of data that came with the command.
func (c command) capsuleData(size int) ([]byte, status) {
	data, offset, length := c.record[commandSize:], c.get64(24), uint64(c.get32(32))
	switch {
	case offset > uint64(len(data)):
		return nil, statusInvalidSGLOffset
	case length != uint64(size) || length > uint64(len(data))-offset:
		return nil, statusInvalidSGLLength
	}
	return data[offset : offset+length], statusSuccess
}

// refusal is why the RDMA connection for a queue is rejected.
type refusal uint16

const (
	refusedLength      refusal = 1
	refusedFormat      refusal = 2
	refusedQueueID     refusal = 3
	refusedReceiveSize refusal = 4
	refusedSendSize    refusal = 5
	refusedNoResources refusal = 6
)

const privateDataSize = 32

func (r refusal) privateData() []byte {
	data := make(record, 4)
	data.put16(2, uint16(r))
	return data
}

func acceptance(depth int) []byte {
	data := make(record, privateDataSize)
	data.put16(2, uint16(depth)) // CRQSIZE
	return data
}
