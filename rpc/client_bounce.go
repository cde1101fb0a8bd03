package rpc

import (
	"bytes"
	"crypto/subtle"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	minBounceSize = 4 << 10
	// An unused bounce buffer is closed after between one and two times bounceIdleTime.
	bounceIdleTime = time.Second
)

// bounceBuffer is registered memory that a server reads and writes in place of some parts of an
// offer. The parts are copied in before the call, and the server's changes are copied out
// afterwards. That saves registering memory for each call, because the buffer keeps its key between
// calls. But a server then still knows the key, so a buffer must never be used with a second
// server.
type bounceBuffer struct {
	class  bounceClass
	region *qpactor.Region
	// grants open the region on the devices of other rails than its class's.
	grants map[qpactor.Memory]*qpactor.Region
	data   []byte
	// original is a copy of what the server was given, and is nil if the server may not write. The
	// server's writes are found by comparing data with it.
	original []byte
	used     int
}

// bounceClass is what a bounce buffer must match to be reused for another call.
type bounceClass struct {
	memory qpactor.Memory
	size   int
	rights qpactor.Rights
}

// fill copies a part in at offset, which must lie after all earlier parts.
func (b *bounceBuffer) fill(offset int, part []byte) {
	copied := copy(b.data[offset:], part)
	b.used = offset + copied
	if b.original != nil {
		// This copies from data and not from part, which another call's server may be changing.
		copy(b.original[offset:], b.data[offset:b.used])
	}
}

// remoteOn returns the whole buffer's descriptor for a device.
func (b *bounceBuffer) remoteOn(memory qpactor.Memory) (qpactor.Remote, error) {
	if memory == b.class.memory {
		return b.region.Remote(), nil
	}
	if grant := b.grants[memory]; grant != nil {
		return grant.Remote(), nil
	}
	grant, err := memory.Grant(b.region.Buffer(0, len(b.data)), b.class.rights)
	if err != nil {
		return qpactor.Remote{}, err
	}
	if b.grants == nil {
		b.grants = map[qpactor.Memory]*qpactor.Region{}
	}
	b.grants[memory] = grant
	return grant.Remote(), nil
}

// copyChanges stores in part only the bytes that the server has changed. The other bytes of part
// may be read-only, or in use by others, or may have been written for another call meanwhile.
func (b *bounceBuffer) copyChanges(part []byte, offset int) (err error) {
	current := b.data[offset:][:len(part)]
	original := b.original[offset:][:len(part)]
	if bytes.Equal(current, original) {
		return nil
	}

	// If part is read-only, a store faults. That fails the call, and not the program.
	wasPanicOnFault := debug.SetPanicOnFault(true)
	defer debug.SetPanicOnFault(wasPanicOnFault)
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("%w: the server wrote to an offer whose memory cannot be written; "+
				"set Request.OfferRights to AllowRead (%v)", os.ErrPermission, fault)
		}
	}()

	// The original is not needed again, so it is overwritten with the difference. Each run of
	// bytes other than zero in diff is a run that the server has changed.
	diff := original
	subtle.XORBytes(diff, original, current)
	for start := 0; start < len(diff); {
		if diff[start] == 0 {
			start++
			continue
		}
		length := bytes.IndexByte(diff[start:], 0)
		if length < 0 {
			length = len(diff) - start
		}
		copy(part[start:], current[start:start+length])
		start += length
	}
	return nil
}

func (b *bounceBuffer) close() {
	// A failure does no harm: the buffer holds nothing of the caller's, and the end of the loop
	// tries again.
	for _, grant := range b.grants {
		_ = grant.Close()
	}
	_ = b.region.Close()
}

// bouncePool keeps a session's bounce buffers between calls.
type bouncePool struct {
	mu sync.Mutex
	// fresh has the buffers that came back since the last expiry, and stale has those that the next
	// expiry closes.
	fresh, stale map[bounceClass][]*bounceBuffer
	expiry       *time.Timer
	closed       bool
}

// get returns a zeroed buffer with room for size bytes.
func (p *bouncePool) get(memory qpactor.Memory, size int, rights qpactor.Rights) (*bounceBuffer, error) {
	class := bounceClass{memory: memory, size: nextPowerOfTwo(max(size, minBounceSize)), rights: rights}
	if b := p.takeIdle(class); b != nil {
		return b, nil
	}
	region, err := memory.Expose(class.size, rights)
	if errors.Is(err, syscall.ENOMEM) {
		p.closeIdle()
		region, err = memory.Expose(class.size, rights)
	}
	if err != nil {
		return nil, err
	}
	b := &bounceBuffer{class: class, region: region, data: region.Bytes()}
	if rights&qpactor.AllowWrite != 0 {
		b.original = make([]byte, class.size)
	}
	return b, nil
}

// nextPowerOfTwo returns the least power of two that is not below n.
func nextPowerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }

func (p *bouncePool) takeIdle(class bounceClass) *bounceBuffer {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, idle := range [...]map[bounceClass][]*bounceBuffer{p.fresh, p.stale} {
		if last := len(idle[class]) - 1; last >= 0 {
			b := idle[class][last]
			idle[class] = slices.Delete(idle[class], last, last+1)
			reclaimable.Add(-1)
			return b
		}
	}
	return nil
}

// put keeps a buffer for a later call. It zeroes the buffer first, because the server can still
// read it.
func (p *bouncePool) put(b *bounceBuffer) {
	clear(b.data[:b.used])
	b.used = 0
	if !p.addIdle(b) {
		b.close()
	}
}

// addIdle keeps a buffer. It reports false if the pool is closed.
func (p *bouncePool) addIdle(b *bounceBuffer) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return false
	}
	if p.fresh == nil {
		p.fresh = map[bounceClass][]*bounceBuffer{}
	}
	p.fresh[b.class] = append(p.fresh[b.class], b)
	reclaimable.Add(1)
	if p.expiry == nil {
		p.expiry = time.AfterFunc(bounceIdleTime, p.expire)
	}
	return true
}

// expire closes the stale buffers, and makes the fresh ones stale.
func (p *bouncePool) expire() {
	p.mu.Lock()
	expired := p.stale
	p.stale = p.fresh
	p.fresh = nil
	if p.expiry != nil {
		p.expiry.Stop()
		p.expiry = nil
	}
	if p.stale != nil {
		p.expiry = time.AfterFunc(bounceIdleTime, p.expire)
	}
	p.mu.Unlock()
	for _, buffers := range expired {
		for _, b := range buffers {
			b.close()
			reclaimable.Add(-1)
		}
	}
}

// closeIdle closes every buffer that is not in use: first the stale ones, and then the fresh.
func (p *bouncePool) closeIdle() {
	p.expire()
	p.expire()
}

// close is called when the session ends. Buffers that are in use are closed as they come back.
func (p *bouncePool) close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.closeIdle()
}
