package verbs

import (
	"errors"
	"math"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// pollTargets keeps alive the memory that a poll of one queue's completions may still write to.
//
// mlx5 and hns deliver a small message inside its completion, and the poll copies it to the address
// in the work request without checking the key. That address must therefore be a virtual one, and
// must stay mapped even after its MR is closed.
//
// On other devices a queue's pollTargets is nil. The lock of the queue's poster guards it.
type pollTargets struct {
	held map[*MR]pollTarget
	// posted counts the requests that the queue has taken, and so numbers them. The queue holds
	// depth requests, so request n has been polled by the time that posted reaches n+depth.
	posted, depth int64
	// releasedAt is the value of posted when MRs were last released.
	releasedAt int64
}

type pollTarget struct {
	// SGE has the virtual address of the MR's first byte, and the key that goes with it.
	provider.SGE
	// last is an upper bound on the number of the latest request that names the MR.
	last int64
}

func (d *Device) newPollTargets(depth int) *pollTargets {
	if !d.pollWritesBuffers {
		return nil
	}
	return &pollTargets{held: map[*MR]pollTarget{}, depth: int64(depth)}
}

// holdUntilClose keeps every MR until the queue is closed. An SRQ needs this once its receives
// complete on several CQs: any of those CQs may be polled at any later time, so the count of posts
// proves nothing.
func (t *pollTargets) holdUntilClose() { t.depth = math.MaxInt64 }

// hold keeps mr's memory alive for a request that is about to be posted. requests is the length of
// the list that the request is in. It returns the address and key of the memory's first byte.
func (t *pollTargets) hold(mr *MR, requests int) (provider.SGE, error) {
	target, known := t.held[mr]
	if !known {
		start, err := mr.useAtVirtualAddress()
		if err != nil {
			return provider.SGE{}, err
		}
		target.SGE = start
	}
	target.last = max(target.last, t.posted+int64(requests))
	t.held[mr] = target
	return target.SGE, nil
}

// count records that requests were posted. Once per queue depth it releases the MRs whose requests
// must have been polled.
func (t *pollTargets) count(requests int) {
	if t == nil {
		return
	}
	t.posted += int64(requests)
	if t.posted-t.releasedAt >= t.depth {
		t.releasedAt = t.posted
		t.releaseUpTo(t.posted - t.depth)
	}
}

// close releases every MR. Call it once the queue is destroyed, which discards its completions.
func (t *pollTargets) close() {
	if t != nil {
		t.releaseUpTo(math.MaxInt64)
	}
}

func (t *pollTargets) releaseUpTo(request int64) {
	for mr, target := range t.held {
		if target.last <= request {
			delete(t.held, mr)
			mr.mu.Lock()
			// Unmapping comes only after the MR's Close has returned, so a failure has no caller to
			// go to.
			_ = mr.dropUserLocked()
			mr.mu.Unlock()
		}
	}
}

// useAtVirtualAddress adds a user of the memory, and returns its virtual address with a key for
// that address. If the MR's device address is not its virtual address, the memory is registered a
// second time, without remote rights.
func (mr *MR) useAtVirtualAddress() (provider.SGE, error) {
	mr.mu.Lock()
	defer mr.mu.Unlock()
	if mr.closed.Load() {
		return provider.SGE{}, errMRClosed
	}
	first := provider.SGE{Addr: uint64(uintptr(unsafe.Pointer(&mr.mem[0]))), LKey: mr.lkey}
	if mr.addr != first.Addr {
		if mr.local == nil {
			access := provider.Access(mr.access|accessVetted) &^ provider.AccessRemote
			local, err := mr.pd.raw().Register(mr.mem, access)
			if err != nil {
				return provider.SGE{}, errors.Join(errRegisteredTwice, mr.pd.registerFailed(len(mr.mem), err))
			}
			mr.local = local
		}
		first.LKey = mr.local.LKey()
	}
	mr.users++
	return first, nil
}

var errRegisteredTwice = errors.New(
	"this device must register an MR with remote rights a second time to receive into it")
