package main

import "github.com/rdmaloop/rdmaloop/qpactor"

const (
	commandSize    = 64
	completionSize = 16
)

// status is a completion's status field. Its low byte is the code, and the code's type is above
// that.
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

	// doNotRetry is the bit DNR, which may be added to any failure.
	doNotRetry status = 0x4000
)

type opcode uint8

const (
	// These are the opcodes of an I/O queue.
	opFlush opcode = 0x00
	opWrite opcode = 0x01
	opRead  opcode = 0x02

	// These are the opcodes of an admin queue.
	opGetLogPage  opcode = 0x02
	opIdentify    opcode = 0x06
	opAbort       opcode = 0x08
	opSetFeatures opcode = 0x09
	opGetFeatures opcode = 0x0a
	opAsyncEvent  opcode = 0x0c
	opKeepAlive   opcode = 0x18

	// Either kind of queue takes fabrics commands.
	opFabrics opcode = 0x7f
)

// commandID pairs a completion with its command.
type commandID uint16

// command is a message from the host, which NVMe calls a capsule. It has a command of commandSize
// bytes, which data may follow. Like any message, it is valid only until OnMessage returns.
type command struct{ record }

func (c command) opcode() opcode      { return opcode(c.record[0]) }
func (c command) id() commandID       { return commandID(c.get16(2)) }
func (c command) namespaceID() uint32 { return c.get32(4) }

// dword returns the command's 32-bit word with that number, so dword(10) is CDW10.
func (c command) dword(n int) uint32 { return c.get32(4 * n) }

// selector returns the low byte of CDW10. It says which page, log or feature an admin command is
// about.
func (c command) selector() uint8 { return c.record[40] }

// hasSupportedFlags reports whether the command is not fused with another, and describes its data
// with an SGL, as every command on a fabric must.
func (c command) hasSupportedFlags() bool {
	const usesSGL = 0x40
	return c.record[1] == usesSGL
}

// A command's SGL (scatter-gather list) descriptor says where its data is. These are the offsets of
// the descriptor's fields in the command.
const (
	sglAddressField = 24
	sglLengthField  = 32
	sglKeyField     = 35
	sglKindField    = 39
)

// The kinds of SGL descriptor.
const (
	// sglInCapsule means that the data follows the command. The address is an offset in that data.
	sglInCapsule = 0x01
	// sglKeyed means that the data is in the host's memory, for the target to READ or WRITE.
	sglKeyed = 0x40
	// sglKeyedInvalidate means the same, and also asks the target to invalidate the memory's key.
	sglKeyedInvalidate = 0x4f
)

func (c command) sglKind() uint8 { return c.record[sglKindField] }

// hostMemory returns the host's memory that a keyed descriptor names. It must have size bytes.
func (c command) hostMemory(size int) (qpactor.Remote, status) {
	if kind := c.sglKind(); kind != sglKeyed && kind != sglKeyedInvalidate {
		return qpactor.Remote{}, statusInvalidSGLType
	}
	host := qpactor.Remote{
		Addr:   c.get64(sglAddressField),
		Length: uint64(c.get32(sglLengthField) & 0xffffff), // A keyed descriptor's length has 3 bytes.
		Key:    c.get32(sglKeyField),
		Rights: qpactor.AllowRead | qpactor.AllowWrite,
	}
	wrapsAround := host.Addr+host.Length < host.Addr
	if host.Length != uint64(size) || wrapsAround {
		return qpactor.Remote{}, statusInvalidSGLLength
	}
	return host, statusSuccess
}

// capsuleData returns the data that came with the command. It must have size bytes.
func (c command) capsuleData(size int) ([]byte, status) {
	data := c.record[commandSize:]
	offset := c.get64(sglAddressField)
	if offset > uint64(len(data)) {
		return nil, statusInvalidSGLOffset
	}
	data = data[offset:]
	length := c.get32(sglLengthField)
	if uint64(length) != uint64(size) || size > len(data) {
		return nil, statusInvalidSGLLength
	}
	return data[:size], statusSuccess
}
