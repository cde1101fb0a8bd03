package selftest

import (
	"context"
	"encoding/binary"
	"fmt"
)

var transferSizes = []int{0, 1, 7, 8, 64, 65, 80, 81, 1023, 1024, 1025, 4095, 4096, 4097, 65537, maxTransferSize}

// transferOffsets has an aligned offset and an odd one.
var transferOffsets = []int{0, 4093}

// checkRead READs each size at each offset, and then makes many small READs at once.
func checkRead(ctx context.Context, cl *client) (string, error) {
	r, err := cl.openRegion(ctx)
	if err != nil {
		return "", err
	}
	sizes := transferSizes
	if cl.run.report.Peer.Driver == "siw" {
		// Leave out the empty READ. When siw has to queue one, it answers with the bytes that it
		// sent last, which ends the connection.
		sizes = sizes[1:]
	}
	for _, size := range sizes {
		for _, offset := range transferOffsets {
			if err := r.read(ctx, offset, size); err != nil {
				return "", err
			}
		}
	}
	const reads, stride = 128, 4001
	smallest := sizes[0]
	err = inParallel(ctx, reads, func(i int) error {
		size := smallest + (i%8)*500
		return r.read(ctx, i*stride, size)
	})
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%d sizes from %d B to 1 MiB, and many at once", len(sizes), smallest), nil
}

// checkWrite WRITEs each size at each offset.
func checkWrite(ctx context.Context, cl *client) (string, error) {
	r, err := cl.openRegion(ctx)
	if err != nil {
		return "", err
	}
	for _, size := range transferSizes {
		for _, offset := range transferOffsets {
			if err := r.write(ctx, offset, size); err != nil {
				return "", fmt.Errorf("a WRITE of %d bytes at offset %d: %w", size, offset, err)
			}
		}
	}
	return fmt.Sprintf("%d sizes from 0 bytes to 1 MiB", len(transferSizes)), nil
}

const (
	// atomicOffset is the place in the region of the word that the atomics change.
	atomicOffset = 64
	fetchAdds    = 128
	// addend changes both halves of the word.
	addend uint64 = 1<<32 + 1
)

// checkAtomics changes one word with many fetch-adds at once, and then with compare-swap.
func checkAtomics(ctx context.Context, cl *client) (string, error) {
	r, err := cl.openRegion(ctx)
	if err != nil {
		return "", err
	}
	// The two hosts may order a word's bytes differently, so learn the order from the first value.
	first, err := cl.conn.FetchAdd(ctx, r.remote, atomicOffset, 0)
	if err != nil {
		return "", err
	}
	word := r.want[atomicOffset : atomicOffset+8]
	var order binary.ByteOrder
	switch first {
	case binary.LittleEndian.Uint64(word):
		order = binary.LittleEndian
	case binary.BigEndian.Uint64(word):
		order = binary.BigEndian
	default:
		return "", fmt.Errorf("fetch-add found %#x in the bytes %x", first, word)
	}

	if err := r.addInParallel(ctx, first); err != nil {
		return "", err
	}
	const swapped = 0x0102030405060708
	total := first + fetchAdds*addend
	// The first swap must fail, and the second must succeed.
	for _, guess := range []uint64{total + 1, total} {
		old, err := cl.conn.CompareSwap(ctx, r.remote, atomicOffset, guess, swapped)
		if err != nil {
			return "", err
		}
		if old != total {
			return "", fmt.Errorf("compare-swap found %#x in place of %#x", old, total)
		}
	}
	order.PutUint64(word, swapped)
	if err := r.verify(ctx, atomicOffset); err != nil {
		return "", err
	}
	return fmt.Sprintf("%d fetch-adds at once, and compare-swap", fetchAdds), nil
}

// addInParallel makes the fetch-adds on a word that starts at first. It checks that each of them
// found one of the values that the word passes through, and that no two found the same.
func (r *remoteRegion) addInParallel(ctx context.Context, first uint64) error {
	var found [fetchAdds]uint64
	err := inParallel(ctx, fetchAdds, func(i int) (err error) {
		found[i], err = r.conn.FetchAdd(ctx, r.remote, atomicOffset, addend)
		return err
	})
	if err != nil {
		return err
	}
	unseen := map[uint64]bool{}
	for i := range uint64(fetchAdds) {
		unseen[first+i*addend] = true
	}
	for _, old := range found {
		if !unseen[old] {
			return fmt.Errorf("adding %#x to %#x many times at once, fetch-add found %#x out of turn",
				addend, first, old)
		}
		delete(unseen, old)
	}
	return nil
}
