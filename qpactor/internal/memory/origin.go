package memory

import (
	"os"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Origin says where a region's memory came from.
type Origin uint8

const (
	// Supplied memory is the caller's own.
	Supplied Origin = iota
	// Mapped memory was mapped by the library for this region, and is unmapped with it.
	Mapped
	// VettedGrant is a grant of memory that has been registered before, in a pool or in a region.
	// That registration has shown whether a device can write to it.
	VettedGrant
	// UnvettedGrant is a grant of ordinary bytes, or of part of another such grant.
	UnvettedGrant
)

// IsGrant reports whether the region borrows its memory from a buffer.
func (o Origin) IsGrant() bool { return o == VettedGrant || o == UnvettedGrant }

// vetted spares the provider a look at how the process has mapped the memory.
const vetted = verbs.Access(provider.AccessVetted)

// Plan says how to register a region.
type Plan struct {
	// Access is what to ask of the device.
	Access verbs.Access
	// MayBeReadOnly means that AccessLocalWrite is optional. If the device cannot write to the
	// memory, the region is registered without it.
	MayBeReadOnly bool
}

// Plan returns how to register a region whose rights need the given access. A region also asks for
// local writes, so that READs can land in it. A grant asks only for what its rights need.
func (o Origin) Plan(needed verbs.Access) Plan {
	mustWrite := needed&verbs.AccessLocalWrite != 0
	if o.IsGrant() && !mustWrite {
		return Plan{Access: needed | vetted}
	}
	plan := Plan{Access: needed | verbs.AccessLocalWrite, MayBeReadOnly: !mustWrite}
	if o == Mapped || o == VettedGrant {
		plan.Access |= vetted
	}
	return plan
}

// Charge returns how many bytes one registration of size bytes at addr counts against the memory
// limit: all the pages that it touches. A grant brings no memory of its own, so it counts only on a
// device that pins its pages again.
func (o Origin) Charge(addr uint64, size int, devicePins bool) int {
	if o.IsGrant() && !devicePins {
		return 0
	}
	offsetInPage := int(addr % uint64(os.Getpagesize()))
	return bufpool.RoundToPages(offsetInPage + size)
}
