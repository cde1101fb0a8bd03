package verbs

import (
	"errors"
	"math"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// pollTargets is the MRs that polling one queue's completions may still write to. mlx5 and hns put a small message in its
// completion, and the poll copies it to the address in the request, with no look at the key. So that address must
// be a virtual one, and must stay mapped although its MR is closed. On other devices it is nil. Its poster's lock guards it.
type pollTargets struct {
	named map[*MR]pollTarget
	// posted counts the queue's requests. A request has been polled by the time that depth more have been posted.
	posted, depth int64
	sweptAt       int64
}

type pollTarget struct {
	provider.SGE
	// last is no less than the number of the latest request that names it.
	last int64
}

func (d *Device) newPollTargets(depth int) *pollTargets {
	if !d.pollWritesBuffers {
		return nil
	}
	return &pollTargets{named: map[*MR]pollTarget{}, depth: int64(depth)}
}

// loseOrder is for an SRQ whose completions go to several CQs, one of which may be polled at any later time.
func (t *pollTargets) loseOrder() { t.depth = math.MaxInt64 }

// name keeps mr's memory for one of the next so many requests, and returns the address and key of its first byte.
func (t *pollTargets) name(mr *MR, requests int) (provider.SGE, error) {
	target, known := t.named[mr]
	if !known {
		var err error
		if target.SGE, err = mr.useAtVirtualAddress(); err != nil {
			return provider.SGE{}, err
		}
	}
	target.last = max(target.last, t.posted+int64(requests))
	t.named[mr] = target
	return target.SGE, nil
}

// count takes note of requests that were posted, and now and then lets go of the MRs that they have outlasted.
func (t *pollTargets) count(requests int) {
	if t == nil {
		return
	}
	t.posted += int64(requests)
	if t.posted-t.sweptAt >= t.depth {
		t.sweptAt = t.posted
		t.releaseUpTo(t.posted - t.depth)
	}
}

// close is for a queue that has been destroyed, which takes its completions with it.
func (t *pollTargets) close() {
	if t != nil {
		t.releaseUpTo(math.MaxInt64)
	}
}

func (t *pollTargets) releaseUpTo(request int64) {
	for mr, target := range t.named {
		if target.last <= request {
			delete(t.named, mr)
			mr.mu.Lock()
			// The MR's Close has returned, so nobody is left to hear that unmapping failed.
			_ = mr.leaveLocked()
			mr.mu.Unlock()
		}
	}
}

// useAtVirtualAddress adds a user of the memory. If the MR has another address, the memory is registered once more, for this side alone.
func (mr *MR) useAtVirtualAddress() (provider.SGE, error) {
	mr.mu.Lock()
	defer mr.mu.Unlock()
	if mr.closed.Load() {
		return provider.SGE{}, errMRClosed
	}
	first := provider.SGE{Addr: uint64(uintptr(unsafe.Pointer(&mr.mem[0]))), LKey: mr.lkey}
	if mr.addr != first.Addr {
		if mr.local == nil {
			local, err := mr.pd.inner.Register(mr.mem, provider.Access(mr.access|accessVetted)&^provider.AccessRemote)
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

var errRegisteredTwice = errors.New("this device must register an MR with remote rights a second time to receive into it")
