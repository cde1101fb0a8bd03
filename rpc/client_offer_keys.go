package rpc

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file opens a held offer to one server, and closes it again.

// A server reaches each part of an offer either under a key that is registered for just that part,
// or through a bounce buffer, which is registered memory that holds a copy of the part. The choice
// depends on the device and on the part's size:
//
//   - On a device that pins memory, a part gets a key from minPinnedPart bytes on.
//   - On another device, every part gets a key if the offer has at most fewParts parts.
//   - If the offer has more parts than that, a part gets a key from minScatteredPart bytes on.
//   - Device memory cannot be copied, and always gets a key.
const (
	// Where memory is pinned, a key takes two system calls, and a smaller part is cheaper to copy.
	minPinnedPart = 64 << 10
	// Elsewhere a key is cheap, but it still pays to join many small parts in one bounce buffer.
	fewParts         = 16
	minScatteredPart = 8 << 10
)

// reclaimable counts the exposed offers and the idle bounce buffers of all clients, which share the
// process's limit on registered memory. Every such offer or buffer will give its memory back, so a
// call that finds the limit reached waits only while this count shows that there is memory to wait
// for.
var reclaimable atomic.Int32

// maxBounceBytes returns how many bytes of an offer go through bounce buffers at most, on any
// device that does not run out of keys.
func maxBounceBytes(offer []qpactor.Buffer) (size int) {
	for i := range offer {
		if offer[i].Len() < minPinnedPart && !offer[i].OnDevice() {
			size += offer[i].Len()
		}
	}
	return size
}

// expose opens the offer to the server of an attempt, and puts the descriptors into its request.
// After a failure it returns the result of the attempt, and otherwise a result with no error.
func (o *heldOffer) expose(a *attempt, request *frame) result {
	s := a.session
	o.session = s
	// Waiting for memory is worthwhile only if another offer or an idle bounce buffer holds some.
	// Those come and go during the registration, so the count is read both before and after it.
	othersBefore := reclaimable.Add(1) > 1
	var err error
	switch {
	case len(o.parts) == 0:
	case s.hasRails():
		request.keys, err = o.keysForRails(a)
	default:
		request.offer, err = o.exposeOn(a.conn.device)
	}
	othersAfter := reclaimable.Load() > 1
	switch {
	case err == nil:
		return result{}
	case s.isRetired():
		// The registration may have failed because the connection's device has gone.
		return result{outcome: sessionEnding, err: err}
	case errors.Is(err, syscall.ENOMEM) && (othersBefore || othersAfter):
		return result{outcome: noMemory, err: err}
	default:
		return result{outcome: failedNotRun, err: err}
	}
}

// keysForRails exposes the offer on as many of the session's devices as it can use, and returns
// its descriptors for those. It fails only if no device will do.
func (o *heldOffer) keysForRails(a *attempt) (sets []keySet, _ error) {
	devices, wanted := o.session.devicesFor(a, o.parts[0].buffer)
	var failures error
	for _, d := range devices {
		if len(sets) == wanted {
			break
		}
		parts, err := o.exposeOn(d)
		if err != nil {
			failures = errors.Join(failures, err)
			continue
		}
		sets = append(sets, keySet{device: d.number, parts: parts})
	}
	if len(sets) == 0 {
		return nil, failures
	}
	return sets, nil
}

// exposeOn opens the offer on one device, unless it is open there, and returns the descriptors.
func (o *heldOffer) exposeOn(d device) ([]qpactor.Remote, error) {
	if i := slices.IndexFunc(o.sets, func(set keySet) bool { return set.device == d.number }); i >= 0 {
		return o.sets[i].parts, nil
	}
	isFirst := len(o.sets) == 0
	remotes := make([]qpactor.Remote, len(o.parts))
	var err error
	if isFirst {
		err = o.keyOrBounce(d.memory, remotes)
	} else {
		err = o.keyAgain(d.memory, remotes)
	}
	if err == nil {
		remotes, err = o.describeBounced(d.memory, remotes)
	}
	if err != nil {
		return nil, err
	}
	o.sets = append(o.sets, keySet{device: d.number, parts: remotes})
	return remotes, nil
}

// keyOrBounce gives each part a key, and its descriptor in remotes, or else copies it into a bounce
// buffer.
func (o *heldOffer) keyOrBounce(memory qpactor.Memory, remotes []qpactor.Remote) error {
	// An earlier device may have failed halfway.
	o.returnBounceBuffers()
	minKeyed := o.minKeyedPart(memory)
	var bounceSizes [len(o.bounceBuffers)]int
	unexpected := 0
	for i := range o.parts {
		part := &o.parts[i]
		if o.useRegionKey(part, memory, &remotes[i]) {
			continue
		}
		if part.buffer.Len() >= minKeyed || part.buffer.OnDevice() {
			err := o.useOwnKey(part, memory, &remotes[i])
			if err == nil {
				continue
			}
			if part.buffer.OnDevice() {
				return fmt.Errorf("lend device memory, which cannot be copied and so needs a key of its own "+
					"unless ClientConfig.ShareRegionKeys is set: %w", err)
			}
			// Even memory that the device will not register, such as a mapped file, can be copied.
			unexpected += part.buffer.Len()
		}
		part.bounced = true
		part.bounceOffset = bounceSizes[part.rights]
		bounceSizes[part.rights] += part.buffer.Len()
	}
	if err := o.copyIn(memory, bounceSizes[:]); err != nil {
		return err
	}
	o.client.counts.copiedBytes.Add(uint64(unexpected))
	return nil
}

// keyAgain gives keys on another device to the parts that have them on the first.
func (o *heldOffer) keyAgain(memory qpactor.Memory, remotes []qpactor.Remote) error {
	for i := range o.parts {
		part := &o.parts[i]
		if part.bounced || o.useRegionKey(part, memory, &remotes[i]) {
			continue
		}
		if err := o.useOwnKey(part, memory, &remotes[i]); err != nil {
			return err
		}
	}
	return nil
}

// minKeyedPart returns the size from which a part gets a key of its own.
func (o *heldOffer) minKeyedPart(memory qpactor.Memory) int {
	switch {
	case memory.Device().Info().Capabilities.Has(verbs.CapPinsMemory):
		return minPinnedPart
	case len(o.parts) > fewParts:
		return minScatteredPart
	default:
		return 0
	}
}

// useRegionKey describes a part under its region's key. It reports false if the client may not
// share such keys, if there is none, or if it lacks some of the part's rights.
func (o *heldOffer) useRegionKey(p *offerPart, memory qpactor.Memory, into *qpactor.Remote) bool {
	if !o.client.config.ShareRegionKeys || p.buffer.Rights()&p.rights != p.rights {
		return false
	}
	remote, err := p.buffer.RemoteOn(memory)
	if err != nil || remote.Rights&p.rights != p.rights {
		return false
	}
	remote.Rights = p.rights
	*into = remote
	return true
}

// useOwnKey registers just a part's bytes, and describes the part under that key.
func (o *heldOffer) useOwnKey(p *offerPart, memory qpactor.Memory, into *qpactor.Remote) error {
	rights := p.rights | (p.buffer.Rights() & qpactor.AllowRelaxedOrdering)
	key, err := memory.Grant(p.held.Buffer(0, p.buffer.Len()), rights)
	if err != nil {
		return err
	}
	o.keys = append(o.keys, key)
	*into = key.Remote()
	return nil
}

// copyIn takes a bounce buffer for each set of rights that has a size, and copies the parts in.
func (o *heldOffer) copyIn(memory qpactor.Memory, sizes []int) error {
	for rights, size := range sizes {
		if size == 0 {
			continue
		}
		bounce, err := o.session.bouncePool.get(memory, size, qpactor.Rights(rights))
		if err != nil {
			return fmt.Errorf("lend an offer, which needs registered memory of its own "+
				"unless ClientConfig.ShareRegionKeys is set: %w", err)
		}
		o.bounceBuffers[rights] = bounce
	}
	for i := range o.parts {
		if part := &o.parts[i]; part.bounced {
			o.bounceBuffers[part.rights].fill(part.bounceOffset, part.held.Bytes())
		}
	}
	return nil
}

// describeBounced fills in the descriptors of the bounced parts. Neighbours in one bounce buffer
// share a descriptor, so that the server moves them in one operation. It returns the shortened
// list, which reuses the memory of remotes.
func (o *heldOffer) describeBounced(memory qpactor.Memory, remotes []qpactor.Remote) ([]qpactor.Remote, error) {
	joined := remotes[:0]
	var previous *bounceBuffer
	for i, remote := range remotes {
		part := &o.parts[i]
		if !part.bounced {
			joined = append(joined, remote)
			previous = nil
			continue
		}
		bounce := o.bounceBuffers[part.rights]
		length := uint64(part.buffer.Len())
		last := len(joined) - 1
		if bounce == previous && joined[last].Length+length <= maxPartSize {
			joined[last].Length += length
			continue
		}
		whole, err := bounce.remoteOn(memory)
		if err != nil {
			return nil, err
		}
		remote, _ = whole.Slice(uint64(part.bounceOffset), length) // The buffer has room for every part.
		joined = append(joined, remote)
		previous = bounce
	}
	return joined, nil
}

// copyOut stores what the server has written to the bounce buffers in the caller's memory.
func (o *heldOffer) copyOut() error {
	for i := range o.parts {
		part := &o.parts[i]
		if !part.bounced || part.rights&qpactor.AllowWrite == 0 {
			continue
		}
		if err := o.bounceBuffers[part.rights].copyChanges(part.held.Bytes(), part.bounceOffset); err != nil {
			return err
		}
	}
	return nil
}

// revoke ends the server's access to the offer. After an error some key still works, and revoke
// must be called again.
func (o *heldOffer) revoke() error {
	if o.session == nil {
		return nil
	}
	var failure error
	o.keys = slices.DeleteFunc(o.keys, func(key *qpactor.Region) bool {
		err := key.Close()
		failure = errors.Join(failure, err)
		return err == nil
	})
	o.sets = o.sets[:0]
	o.returnBounceBuffers()
	if failure != nil {
		return failure
	}
	o.session = nil
	reclaimable.Add(-1)
	return nil
}

func (o *heldOffer) returnBounceBuffers() {
	for i := range o.parts {
		o.parts[i].bounced = false
	}
	for _, bounce := range o.bounceBuffers {
		if bounce != nil {
			o.session.bouncePool.put(bounce)
		}
	}
	clear(o.bounceBuffers[:])
}
