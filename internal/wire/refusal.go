package wire

import "bytes"

// A refusal is its magic, one byte each for its version, its reason and the length of its data, and
// then the data.
const (
	refusalMagic    = "RDLR"
	refusalVersion  = 1
	refusalReasonAt = 5
	refusalLengthAt = 6
	refusalSize     = 7
	// maxRefusalData is what fits in the 148 bytes of private data of an InfiniBand reject.
	maxRefusalData = 148 - refusalSize
)

// Reason is why a managed listener refused a request.
type Reason uint8

// The reasons for a refusal.
const (
	// ByApplication means that the listener's own code rejected the request.
	ByApplication Reason = iota + 1
	// NotManaged means that the request had no hello.
	NotManaged
	// BadHello means that the request's hello was malformed, or could not be agreed to.
	BadHello
	// Overloaded means that the listener cannot take another connection at present.
	Overloaded
	// ShuttingDown means that the listener is closing.
	ShuttingDown
)

// Refusal is the private data of a managed listener's reject.
type Refusal struct {
	Reason Reason
	// Data is the application's own if Reason is ByApplication. Otherwise it is an explanation in
	// English.
	Data []byte
}

// Encode returns the refusal's bytes, with Data cut to what fits.
func (r Refusal) Encode() []byte {
	data := r.Data[:min(len(r.Data), maxRefusalData)]
	b := append([]byte(refusalMagic), refusalVersion, uint8(r.Reason), uint8(len(data)))
	return append(b, data...)
}

// ParseRefusal decodes a refusal, and reports false if b does not start with one. The result's Data
// points into b.
func ParseRefusal(b []byte) (Refusal, bool) {
	if len(b) < refusalSize || !bytes.HasPrefix(b, []byte(refusalMagic)) {
		return Refusal{}, false
	}
	end := refusalSize + int(b[refusalLengthAt])
	if end > len(b) {
		return Refusal{}, false
	}
	return Refusal{Reason: Reason(b[refusalReasonAt]), Data: b[refusalSize:end:end]}, true
}
