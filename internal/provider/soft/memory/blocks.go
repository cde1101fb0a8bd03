//go:build linux

package memory

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// CheckBlocks fails unless each block is registered in d with the rights in need. Its errors are of
// type [iwarp.Fault].
func (d *Domain) CheckBlocks(list iwarp.BlockList, need provider.Access) error {
	for i := range list.Len() {
		if _, err := d.find(list.At(i), need); err != nil {
			return err
		}
	}
	return nil
}

// VisitBlocks gives visit the bytes of each block in turn, which are valid only during that call.
// It stops at a block that is not registered in d with the rights in need, or whose pages are gone.
// Its errors wrap an [iwarp.Fault].
func (d *Domain) VisitBlocks(list iwarp.BlockList, need provider.Access, visit func(block []byte)) (err error) {
	// Blocks that follow one another in one region share a Borrow.
	var region *Region
	pagesAreThere := sys.CatchFault(func() {
		for i := range list.Len() {
			block := list.At(i)
			if region != nil && (region.key != block.LKey || !region.holds(block)) {
				region.Return()
				region = nil
			}
			if region == nil {
				_, region, err = d.Borrow(block, need)
			}
			if err != nil {
				return
			}
			visit(region.bytesOf(block))
		}
	})
	if region != nil {
		region.Return()
	}
	if !pagesAreThere {
		return fmt.Errorf("%w: %w", iwarp.FaultSTag, ErrGone)
	}
	return err
}
