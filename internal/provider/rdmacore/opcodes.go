//go:build cgo && linux

package rdmacore

// #include "datapath.h"
import "C"

import "github.com/rdmaloop/rdmaloop/internal/provider"

type opcodeSets = C.struct_rl_opcodes

// opcodeBits is how many opcodes fit in each of the opcodeSets.
const opcodeBits = 64

func (d *device) supports(op provider.Opcode) bool {
	return op.IsKnown() && d.info.Capabilities.Has(op.Needs())
}

// opcodes tells datapath.c what a QP of the given type may post, and in which forms. It needs the
// device's capabilities and quirks.
func (d *device) opcodes(kind provider.QPType) (sets opcodeSets) {
	for op := range provider.Opcode(opcodeBits) {
		if !d.supports(op) || (kind == provider.UD && op.NeedsConnection()) {
			continue
		}
		bit := C.uint64_t(1) << op
		sets.allowed |= bit
		inlineFails := op == provider.OpSendInvalidate && d.quirks.Has(provider.QuirkNoInlineInvalidate)
		if !op.AwaitsAnswer() && !inlineFails {
			sets.inlinable |= bit
		}
		if op.IsAtomic() {
			sets.atomic |= bit
		}
		if op == provider.OpRead && d.quirks.Has(provider.QuirkEmptyReadNeedsSGE) {
			sets.need_sge |= bit
		}
	}
	return sets
}
