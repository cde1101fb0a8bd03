package selftest

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// remoteRegion is a region at the server, with a local copy of what it should hold.
type remoteRegion struct {
	*client
	remote qpactor.Remote
	want   []byte
}

// openRegion asks the server for a region.
func (cl *client) openRegion(ctx context.Context) (*remoteRegion, error) {
	descriptor, err := cl.ask(ctx, askRegion)
	if err != nil {
		return nil, err
	}
	r := &remoteRegion{client: cl, want: pattern(regionSize, regionSeed)}
	if err := r.remote.UnmarshalBinary(descriptor); err != nil {
		return nil, err
	}
	return r, nil
}

// verify has the server's CPU checksum the region up to end. It covers one page more than that, so
// that it also finds bytes that were written to the wrong place.
func (r *remoteRegion) verify(ctx context.Context, end int) error {
	end = min(end+pageSize, regionSize)
	sum, err := r.askWith(ctx, askChecksum, uint32(end))
	if err != nil {
		return err
	}
	if compare(sum, checksum(r.want[:end])) != nil {
		return errors.New("the server's region does not hold what it should")
	}
	return nil
}

// read READs size bytes at offset and compares them. It also checks that the local bytes around the
// destination stay as they were.
func (r *remoteRegion) read(ctx context.Context, offset, size int) error {
	const margin = 16
	b, err := r.conn.Memory().NewReadBuffer(size + 2*margin)
	if err != nil {
		return err
	}
	defer b.Release()
	want := pattern(b.Len(), regionSeed+1)
	copy(b.Bytes(), want)
	copy(want[margin:], r.want[offset:offset+size])

	err = r.conn.Read(ctx, b.Slice(margin, margin+size), r.remote, uint64(offset))
	if err == nil {
		err = compare(b.Bytes(), want)
	}
	if err != nil {
		return fmt.Errorf("a READ of %d bytes at offset %d, into offset %d of a buffer: %w", size, offset, margin, err)
	}
	return nil
}

// prepareWrite returns a buffer of new bytes to WRITE at offset, and records that the region should
// hold them there. The caller must release the buffer.
func (r *remoteRegion) prepareWrite(offset, size int) (qpactor.Buffer, error) {
	b, err := r.conn.Memory().NewBuffer(max(size, 1))
	if err != nil {
		return qpactor.Buffer{}, err
	}
	// The seed differs from the region's own, and from that of any other WRITE.
	seed := (uint64(offset)<<32 | uint64(size)) + regionSeed + 1
	copy(b.Bytes(), pattern(b.Len(), seed))
	copy(r.want[offset:], b.Bytes()[:size])
	return b.Slice(0, size), nil
}

// write WRITEs size bytes at offset and verifies them. It asks for the checksum without waiting for
// the WRITE to complete, because a message must not overtake a WRITE. That also tests a small WRITE
// with a message of 8 bytes right behind it, which is a pair that Chelsio's driver treats
// specially.
func (r *remoteRegion) write(ctx context.Context, offset, size int) error {
	b, err := r.prepareWrite(offset, size)
	if err != nil {
		return err
	}
	defer b.Release()
	result := make(chan error, 1)
	err = r.conn.WriteFunc(r.remote, uint64(offset), b, func(err error) { result <- err })
	if err != nil {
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

// writeImmediate WRITEs size bytes with immediate data, and verifies both.
func (r *remoteRegion) writeImmediate(ctx context.Context, size int, immediate uint32) error {
	b, err := r.prepareWrite(0, size)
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
