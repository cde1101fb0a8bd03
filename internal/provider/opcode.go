package provider

type opcodeTraits uint8

const (
	known opcodeTraits = 1 << iota
	oneSided
	awaitsAnswer
	atomicOp
	immediate
	takesReceive
	invalidates
)

// opcodes is the one place that classifies them. Their numbers are ibverbs', and their order means nothing.
var opcodes = [256]opcodeTraits{
	OpWrite:          known | oneSided,
	OpWriteImmediate: known | oneSided | immediate | takesReceive,
	OpSend:           known | takesReceive,
	OpSendImmediate:  known | immediate | takesReceive,
	OpSendInvalidate: known | invalidates | takesReceive,
	OpRead:           known | oneSided | awaitsAnswer,
	OpCompareSwap:    known | oneSided | awaitsAnswer | atomicOp,
	OpFetchAdd:       known | oneSided | awaitsAnswer | atomicOp,
}

// IsKnown reports whether op is one of the constants. For any other, every method reports false.
func (op Opcode) IsKnown() bool { return opcodes[op]&known != 0 }

// IsOneSided reports whether op names the peer's memory by an address and a key.
func (op Opcode) IsOneSided() bool { return opcodes[op]&oneSided != 0 }

// AwaitsAnswer reports whether the peer answers op with data, which lands in the request's
// buffers. Such a request cannot be inline, and counts against the initiator depth.
func (op Opcode) AwaitsAnswer() bool { return opcodes[op]&awaitsAnswer != 0 }

// IsAtomic reports whether op is an atomic operation on 8 bytes.
func (op Opcode) IsAtomic() bool { return opcodes[op]&atomicOp != 0 }

// HasImmediate reports whether op carries immediate data.
func (op Opcode) HasImmediate() bool { return opcodes[op]&immediate != 0 }

// TakesReceive reports whether op uses up one of the peer's receives.
func (op Opcode) TakesReceive() bool { return opcodes[op]&takesReceive != 0 }

// NeedsConnection reports whether op names a key of the peer's, which a datagram cannot.
func (op Opcode) NeedsConnection() bool { return opcodes[op]&(oneSided|invalidates) != 0 }

// Needs returns what a device must have to post op.
func (op Opcode) Needs() Capabilities {
	switch traits := opcodes[op]; {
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
