package selftest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

var transferSizes = []int{0, 1, 7, 8, 64, 65, 80, 81, 1023, 1024, 1025, 4095, 4096, 4097, 65537, largestTransfer}

// transferOffsets has an aligned start and an odd one.
var transferOffsets = []int{0, 4093}

// farRegion is a region of the server's, and what it should hold.
type farRegion struct {
	*session
	remote qpactor.Remote
	want   []byte
}

func (s *session) region(ctx context.Context) (*farRegion, error) {
	descriptor, err := s.ask(ctx, askRegion)
	if err != nil {
		return nil, err
	}
	r := &farRegion{session: s, want: pattern(regionSize, regionSeed)}
	return r, r.remote.UnmarshalBinary(descriptor)
}

// verify has the server's CPU look at the region up to a page past end, so that it also finds bytes in the wrong place.
func (r *farRegion) verify(ctx context.Context, end int) error {
	end = min(end+4096, regionSize)
	sum, err := r.askWith(ctx, askChecksum, uint32(end))
	if err == nil && compare(sum, checksum(r.want[:end])) != nil {
		return errors.New("the server's region does not hold what it should")
	}
	return err
}

// read also checks that the bytes around the destination stay as they were.
func (r *farRegion) read(ctx context.Context, offset, size int) error {
	const margin = 16
	b, err := r.conn.Memory().NewReadBuffer(size + 2*margin)
	if err != nil {
		return err
	}
	defer b.Release()
	want := pattern(b.Len(), regionSeed+1)
	copy(b.Bytes(), want)
	copy(want[margin:], r.want[offset:][:size])
	if err = r.conn.Read(ctx, b.Slice(margin, margin+size), r.remote, uint64(offset)); err == nil {
		err = compare(b.Bytes(), want)
	}
	if err != nil {
		return fmt.Errorf("a READ of %d bytes at offset %d, into offset %d of a buffer: %w", size, offset, margin, err)
	}
	return nil
}

func checkRead(ctx context.Context, s *session) (string, error) {
	r, err := s.region(ctx)
	if err != nil {
		return "", err
	}
	sizes := transferSizes
	if s.report.Peer.Driver == "siw" {
		// When siw has to queue an empty READ, it answers with the bytes that it sent last, which ends the connection.
		sizes = sizes[1:]
	}
	for _, size := range sizes {
		for _, offset := range transferOffsets {
			if err := r.read(ctx, offset, size); err != nil {
				return "", err
			}
		}
	}
	const many = 128
	err = inParallel(ctx, many, func(i int) error { return r.read(ctx, i*4001, sizes[0]+i%8*500) })
	return fmt.Sprintf("%d sizes from %d B to 1 MiB, and many at once", len(sizes), sizes[0]), err
}

// source returns new bytes to WRITE at offset, and expects them there.
func (r *farRegion) source(offset, size int) (qpactor.Buffer, error) {
	b, err := r.conn.Memory().NewBuffer(max(size, 1))
	if err != nil {
		return b, err
	}
	copy(b.Bytes(), pattern(b.Len(), uint64(offset)<<32|uint64(size)+regionSeed+1))
	copy(r.want[offset:], b.Bytes()[:size])
	return b.Slice(0, size), nil
}

// write asks for the checksum without waiting for the WRITE, since a message must not overtake one.
// A small WRITE with 8 bytes right behind it is also a pair that Chelsio's driver treats specially.
func (r *farRegion) write(ctx context.Context, offset, size int) error {
	b, err := r.source(offset, size)
	if err != nil {
		return err
	}
	defer b.Release()
	result := make(chan error, 1)
	if err := r.conn.WriteFunc(r.remote, uint64(offset), b, func(err error) { result <- err }); err != nil {
		return err
	}
	if err := r.verify(ctx, offset+size); err != nil {
		return err
	}
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return fmt.Errorf("no completion: %w", context.Cause(ctx))
	}
}

func checkWrite(ctx context.Context, s *session) (string, error) {
	r, err := s.region(ctx)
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

func checkImmediate(ctx context.Context, s *session) (string, error) {
	const immediate = 0x01020384
	r, err := s.region(ctx)
	if err != nil {
		return "", err
	}
	for _, size := range []int{0, 8, 20000} {
		if err := s.sendImmediate(ctx, echoRequest(size, 0), immediate); err != nil {
			return "", fmt.Errorf("a message of %d bytes: %w", size, err)
		}
		if err := r.writeImmediate(ctx, size, immediate); err != nil {
			return "", fmt.Errorf("a WRITE of %d bytes: %w", size, err)
		}
	}
	return "with messages and with WRITEs", nil
}

func (s *session) sendImmediate(ctx context.Context, message []byte, immediate uint32) error {
	if err := s.conn.SendImmediate(message, immediate); err != nil {
		return err
	}
	m, err := s.receive(ctx)
	if err != nil {
		return err
	}
	if !m.HasImmediate || m.Immediate != immediate {
		return fmt.Errorf("the immediate data came back as %#x, in place of %#x", m.Immediate, immediate)
	}
	return compare(m.Data, message)
}

func (r *farRegion) writeImmediate(ctx context.Context, size int, immediate uint32) error {
	b, err := r.source(0, size)
	if err != nil {
		return err
	}
	defer b.Release()
	if err := r.conn.WriteImmediate(ctx, r.remote, 0, b, immediate); err != nil {
		return err
	}
	if err := r.expect(ctx, writeNotice(immediate, size)); err != nil {
		return fmt.Errorf("its immediate data and length: %w", err)
	}
	return r.verify(ctx, size)
}

func checkAtomics(ctx context.Context, s *session) (string, error) {
	const offset, adds, delta, mark = 64, 128, 1<<32 + 1, 0x0102030405060708
	r, err := s.region(ctx)
	if err != nil {
		return "", err
	}
	// The two hosts may order a word's bytes differently, so the first value is asked for.
	first, err := s.conn.FetchAdd(ctx, r.remote, offset, 0)
	if err != nil {
		return "", err
	}
	word := r.want[offset:][:8]
	var order binary.ByteOrder = binary.LittleEndian
	if first != order.Uint64(word) {
		order = binary.BigEndian
	}
	if first != order.Uint64(word) {
		return "", fmt.Errorf("fetch-add found %#x in the bytes %x", first, word)
	}
	var found [adds]uint64
	if err := inParallel(ctx, adds, func(i int) (err error) {
		found[i], err = s.conn.FetchAdd(ctx, r.remote, offset, delta)
		return err
	}); err != nil {
		return "", err
	}
	var seen [adds]bool
	for _, old := range found {
		step := (old - first) / delta
		if old != first+step*delta || step >= adds || seen[step] {
			return "", fmt.Errorf("adding %#x to %#x many times at once, fetch-add found %#x out of turn", uint64(delta), first, old)
		}
		seen[step] = true
	}
	total := first + adds*delta
	// The first swap must fail, and the second succeed.
	for _, guess := range []uint64{total + 1, total} {
		if old, err := s.conn.CompareSwap(ctx, r.remote, offset, guess, mark); err != nil {
			return "", err
		} else if old != total {
			return "", fmt.Errorf("compare-swap found %#x in place of %#x", old, total)
		}
	}
	order.PutUint64(word, mark)
	return fmt.Sprintf("%d fetch-adds at once, and compare-swap", adds), r.verify(ctx, offset)
}
