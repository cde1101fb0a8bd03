package verbs

import "github.com/rdmaloop/rdmaloop/internal/provider"

// Opcode is the operation of a [SendWR].
type Opcode uint8

const (
	// OpSend delivers a message into the peer's next receive.
	OpSend Opcode = iota
	// OpSendImmediate delivers a message into the peer's next receive, and Immediate in that
	// receive's completion.
	OpSendImmediate
	// OpWrite copies the payload to Remote. The peer gets no completion.
	OpWrite
	// OpWriteImmediate copies the payload to Remote, and then completes the peer's next receive
	// with Immediate.
	OpWriteImmediate
	// OpRead copies from Remote into the SGEs.
	OpRead
	// OpFetchAdd adds Add to the 8 aligned bytes at Remote. Their old value lands in the request's
	// one SGE, which must have 8 bytes.
	OpFetchAdd
	// OpCompareSwap stores Swap in the 8 aligned bytes at Remote if they equal Compare. Their old
	// value lands in the request's one SGE, which must have 8 bytes.
	OpCompareSwap
	// OpSendInvalidate delivers a message and revokes Remote.Key at the peer, which the kernel's
	// storage clients ask for. The key must belong to a fast registration or a memory window. This
	// package makes only ordinary MRs, and naming the key of an ordinary MR may end the connection.
	// On siw the message cannot be inline.
	OpSendInvalidate
)

// operations has each Opcode's name, and its number at the provider.
var operations = [...]struct {
	name string
	raw  provider.Opcode
}{
	OpSend:           {"SEND", provider.OpSend},
	OpSendImmediate:  {"SEND with immediate", provider.OpSendImmediate},
	OpWrite:          {"WRITE", provider.OpWrite},
	OpWriteImmediate: {"WRITE with immediate", provider.OpWriteImmediate},
	OpRead:           {"READ", provider.OpRead},
	OpFetchAdd:       {"fetch-add", provider.OpFetchAdd},
	OpCompareSwap:    {"compare-swap", provider.OpCompareSwap},
	OpSendInvalidate: {"SEND with invalidate", provider.OpSendInvalidate},
}

// String names the operation.
func (o Opcode) String() string {
	if int(o) < len(operations) {
		return operations[o].name
	}
	return nameOf(o, "Opcode", nil)
}

// SendFlags are the options of a [SendWR].
type SendFlags uint8

const (
	// SendFence holds the request until earlier READs and atomics have completed.
	SendFence SendFlags = 1 << iota
	// SendSignaled asks for a completion on success. A failure always has a completion. Signal at
	// least once per queue depth, because only a completion frees a NIC's slots.
	SendSignaled
	// SendSolicited marks the message as urgent, for a receiver that waits only for solicited
	// events.
	SendSolicited

	allSendFlags = SendFence | SendSignaled | SendSolicited
)

// String lists the flags.
func (f SendFlags) String() string { return namesOf(f, []string{"Fence", "Signaled", "Solicited"}) }

// SendWR is a work request for a send queue. Its zero value sends an empty message.
type SendWR struct {
	// ID comes back in the completion.
	ID     uint64
	Opcode Opcode
	Flags  SendFlags
	// SGEs are the local memory. The device owns it until the request completes.
	SGEs []SGE
	// Inline is the payload of a SEND or WRITE, in place of SGEs. It may have up to QPLimits.Inline
	// bytes. It need not be registered, because it is copied during the call.
	Inline []byte
	// Immediate is for OpSendImmediate and OpWriteImmediate.
	Immediate uint32
	// Remote is the target of a WRITE, READ or atomic. OpSendInvalidate uses only its Key.
	Remote RemoteAddr
	// Add, Compare and Swap are the operands of the atomics.
	Add, Compare, Swap uint64
	// To is where a datagram goes. An RC QP ignores it.
	To Destination
}

// Destination is the address of a UD QP or a group.
type Destination struct {
	// AH leads to the port or group. Keep it open until the send completes.
	AH *AH
	// QPNumber is the number of the receiving QP, or MulticastQP.
	QPNumber uint32
	QKey     uint32
}

// MulticastQP is the QP number of every group.
const MulticastQP uint32 = 0xFFFFFF

// RecvWR is a work request for a receive queue.
type RecvWR struct {
	// ID comes back in the completion.
	ID uint64
	// SGEs take the message, in order. Their MRs need AccessLocalWrite, and the
	// device owns the memory until the request completes. On a UD QP the first
	// UDHeaderSize bytes take the header.
	SGEs []SGE
}
