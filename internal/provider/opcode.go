package provider

// opcodeTraits is a set of properties of an Opcode.
type opcodeTraits uint8

const (
	known    opcodeTraits = 1 << iota
	oneSided              // It names the peer's memory by an address and a key.
	awaitsAnswer
	atomicOp
	immediate
	invalidates // It revokes a key of the peer's.
)

// opcodes is the one place that classifies the opcodes. Their numbers come from ibverbs, so their
// order says nothing about their kind.
var opcodes = [256]opcodeTraits{
	OpWrite:          known | oneSided,
	OpWriteImmediate: known | oneSided | immediate,
	OpSend:           known,
	OpSendImmediate:  known | immediate,
	OpSendInvalidate: known | invalidates,
	OpRead:           known | oneSided | awaitsAnswer,
	OpCompareSwap:    known | oneSided | awaitsAnswer | atomicOp,
	OpFetchAdd:       known | oneSided | awaitsAnswer | atomicOp,
}

// IsKnown reports whether op is one of this package's constants. For any other value, the other
// predicates report false too.
func (op Opcode) IsKnown() bool { return opcodes[op]&known != 0 }

// AwaitsAnswer reports whether the peer answers op with data, which lands in the request's
// buffers. Such a request cannot be inline, and counts against the initiator depth.
func (op Opcode) AwaitsAnswer() bool { return opcodes[op]&awaitsAnswer != 0 }

// IsAtomic reports whether op is an atomic operation on 8 bytes.
func (op Opcode) IsAtomic() bool { return opcodes[op]&atomicOp != 0 }

// HasImmediate reports whether op carries immediate data.
func (op Opcode) HasImmediate() bool { return opcodes[op]&immediate != 0 }

// NeedsConnection reports whether op names a key of the peer's, which a datagram cannot.
func (op Opcode) NeedsConnection() bool { return opcodes[op]&(oneSided|invalidates) != 0 }

// Needs returns the capabilities that a device must have to post op.
func (op Opcode) Needs() Capabilities {
	traits := opcodes[op]
	switch {
	case traits&atomicOp != 0:
		return CapAtomics
	case traits&invalidates != 0:
		return CapSendInvalidate
	case traits&immediate == 0:
		return 0
	case traits&oneSided != 0:
		return CapWriteImmediate
	}
	return CapSendImmediate
}
