package rpc

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const readAndWrite = qpactor.AllowRead | qpactor.AllowWrite

// A server reaches each part of an offer either under a key that is registered for just that part,
// or through a bounce buffer, which is registered memory that holds a copy of the part. The choice
// depends on the device and on the part's size:
//
//   - On a device that pins memory, a part gets a key from minPinnedPart bytes on.
//   - On another device, every part gets a key if the offer has at most fewParts parts.
//   - If the offer has more parts than that, a part gets a key from minScatteredPart bytes on.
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

// heldOffer is a call's Request.Offer, from the start of the call until the offer is returned. A
// nil *heldOffer stands for a call with no offer.
//
// It holds the caller's buffers from holdOffer to release. In between, each attempt exposes them to
// one server, and revokes that access when the attempt ends.
type heldOffer struct {
	client *Client
	parts  []offerPart
	// err says why the buffers could not be held.
	err error
	// blocksClose is set while the offer is counted in Client.running.
	blocksClose bool

	// session is the session whose server can reach the offer, or nil if it is not exposed.
	session *clientSession
	// bounceBuffers are indexed by rights, because a key has only one set of them.
	bounceBuffers [readAndWrite + 1]*bounceBuffer
}

// offerPart is one of an offer's buffers.
type offerPart struct {
	buffer qpactor.Buffer
	// held keeps the buffer's memory, and gives its bytes even after their owner has closed the
	// region or released the buffer.
	held   *qpactor.Region
	rights qpactor.Rights

	// While the offer is exposed, a part either has a key of its own, or is copied into a bounce
	// buffer at bounceOffset. A part with neither is reached under the key of its whole region,
	// which only ClientConfig.ShareRegionKeys allows.
	key          *qpactor.Region
	bounced      bool
	bounceOffset int
}

// holdOffer takes a hold on each buffer. It never waits, and makes no call to a device. A failure
// is kept in the offer, for prepare to report.
func (c *Client) holdOffer(buffers []qpactor.Buffer) *heldOffer {
	if len(buffers) == 0 {
		return nil
	}
	o := &heldOffer{client: c}
	o.err = o.hold(buffers)
	return o
}

func (o *heldOffer) hold(buffers []qpactor.Buffer) error {
	if len(buffers) > MaxOffer {
		return fmt.Errorf("%w: it offers %d parts, and the limit is %d", qpactor.ErrTooLarge, len(buffers), MaxOffer)
	}
	o.parts = make([]offerPart, 0, len(buffers))
	for i, buffer := range buffers {
		if uint64(buffer.Len()) > maxPartSize {
			return fmt.Errorf("offer part %d: %w: a part has under 4 GiB; offer it in several", i, qpactor.ErrTooLarge)
		}
		if buffer.Len() == 0 {
			continue
		}
		// A grant with no rights registers nothing. It only keeps the memory from being reused.
		const noRights = 0
		held, err := qpactor.Memory{}.Grant(buffer, noRights)
		if err != nil {
			return fmt.Errorf("offer part %d: %w", i, err)
		}
		o.parts = append(o.parts, offerPart{buffer: buffer, held: held})
	}
	return nil
}

// matches reports whether the offer holds exactly these buffers. A hook may have replaced some of
// the request's buffers.
func (o *heldOffer) matches(buffers []qpactor.Buffer) bool {
	if o == nil {
		return len(buffers) == 0
	}
	rest := o.parts
	for _, buffer := range buffers {
		if buffer.Len() == 0 {
			continue
		}
		if len(rest) == 0 || !rest[0].matches(buffer) {
			return false
		}
		rest = rest[1:]
	}
	return len(rest) == 0 && o.err == nil
}

// matches reports whether buffer, which must not be empty, is this part.
func (p *offerPart) matches(buffer qpactor.Buffer) bool {
	if buffer.Len() != p.buffer.Len() || buffer.Rights() != p.buffer.Rights() {
		return false
	}
	if data := buffer.Bytes(); data != nil {
		return &data[0] == &p.held.Bytes()[0]
	}
	// The owner may release a buffer at any moment, and from then on it has no bytes to compare.
	return p.buffer.Bytes() == nil
}

// prepare gives the parts their rights, and makes Client.Close wait for the offer. It returns an
// error if the offer cannot be made.
func (o *heldOffer) prepare(rights qpactor.Rights) error {
	switch {
	case o == nil:
		return nil
	case o.err != nil:
		return o.err
	case rights&^readAndWrite != 0:
		return fmt.Errorf("Request.OfferRights is %#x; give AllowRead, AllowWrite, both or none", uint8(rights))
	}
	for i := range o.parts {
		part := &o.parts[i]
		part.rights = cmp.Or(rights, part.buffer.Rights()&readAndWrite, readAndWrite)
	}
	c := o.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fatalErr != nil {
		return c.fatalErr
	}
	o.blocksClose = true
	c.running.Add(1)
	return nil
}

// maxBounceBytes returns how many bytes of an offer go through bounce buffers at most, on any
// device that does not run out of keys.
func maxBounceBytes(offer []qpactor.Buffer) (size int) {
	for i := range offer {
		if offer[i].Len() < minPinnedPart {
			size += offer[i].Len()
		}
	}
	return size
}

// expose opens the offer to the server of s, and returns the descriptors to send to it. memory
// belongs to the connection that carries the request. After a failure, expose returns the result of
// the attempt instead.
func (o *heldOffer) expose(s *clientSession, memory qpactor.Memory) ([]qpactor.Remote, result) {
	o.session = s
	// Waiting for memory is worthwhile only if another offer or an idle bounce buffer holds some.
	// Those come and go during the registration, so the count is read both before and after it.
	othersBefore := reclaimable.Add(1) > 1
	remotes, err := o.register(memory)
	othersAfter := reclaimable.Load() > 1
	switch {
	case err == nil:
		return remotes, result{}
	case s.isRetired():
		// The registration may have failed because the connection's device has gone.
		return nil, result{outcome: sessionEnding, err: err}
	case errors.Is(err, syscall.ENOMEM) && (othersBefore || othersAfter):
		return nil, result{outcome: noMemory, err: err}
	default:
		return nil, result{outcome: failedNotRun, err: err}
	}
}

// register gives each part a key or room in a bounce buffer, and returns the descriptors.
func (o *heldOffer) register(memory qpactor.Memory) ([]qpactor.Remote, error) {
	minKeyed := o.minKeyedPart(memory)
	remotes := make([]qpactor.Remote, len(o.parts))
	var bounceSizes [len(o.bounceBuffers)]int
	for i := range o.parts {
		part := &o.parts[i]
		if o.client.config.ShareRegionKeys && part.useRegionKey(memory, &remotes[i]) {
			continue
		}
		if part.buffer.Len() >= minKeyed && part.useOwnKey(memory, &remotes[i]) {
			continue
		}
		// Even memory that the device will not register, such as a mapped file, can be copied.
		part.bounced = true
		part.bounceOffset = bounceSizes[part.rights]
		bounceSizes[part.rights] += part.buffer.Len()
	}
	for rights, size := range bounceSizes {
		if size == 0 {
			continue
		}
		bounce, err := o.session.bouncePool.get(memory, size, qpactor.Rights(rights))
		if err != nil {
			return nil, fmt.Errorf("lend an offer, which needs registered memory of its own "+
				"unless ClientConfig.ShareRegionKeys is set: %w", err)
		}
		o.bounceBuffers[rights] = bounce
	}
	return o.copyIn(remotes), nil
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

// useRegionKey describes the part under its region's key. It reports false if there is no such key,
// or if the key lacks some of the part's rights.
func (p *offerPart) useRegionKey(memory qpactor.Memory, into *qpactor.Remote) bool {
	remote, err := p.buffer.RemoteOn(memory)
	if err != nil || remote.Rights&p.rights != p.rights {
		return false
	}
	remote.Rights = p.rights
	*into = remote
	return true
}

// useOwnKey registers just the part's bytes, and describes the part under that key. It reports
// false if the registration fails.
func (p *offerPart) useOwnKey(memory qpactor.Memory, into *qpactor.Remote) bool {
	rights := p.rights | (p.buffer.Rights() & qpactor.AllowRelaxedOrdering)
	key, err := memory.Grant(p.held.Buffer(0, p.buffer.Len()), rights)
	if err != nil {
		return false
	}
	p.key = key
	*into = key.Remote()
	return true
}

// copyIn copies the bounced parts into their bounce buffers, and fills in their descriptors.
// Neighbours in one bounce buffer share a descriptor, so that the server moves them in one
// operation. It returns the shortened list, which reuses the memory of remotes.
func (o *heldOffer) copyIn(remotes []qpactor.Remote) []qpactor.Remote {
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
		remote = bounce.fill(part.bounceOffset, part.held.Bytes())
		last := len(joined) - 1
		if bounce == previous && joined[last].Length+remote.Length <= maxPartSize {
			joined[last].Length += remote.Length
		} else {
			joined = append(joined, remote)
			previous = bounce
		}
	}
	return joined
}

// endAttempt copies the server's writes out of the bounce buffers, and revokes its access. It
// returns the attempt's result r, changed into a failure if the copy or the revocation fails.
func (o *heldOffer) endAttempt(r result, returned func()) result {
	if r.outcome == replied || r.outcome == failedMayHaveRun {
		if err := o.copyOut(); err != nil {
			r.outcome = failedMayHaveRun
			r.err = errors.Join(r.err, err)
		}
	}
	if err := o.revoke(); err != nil {
		// release keeps trying to revoke the keys, and the call does not wait for that.
		go o.release(returned)
		err = fmt.Errorf("the offer stays lent until Request.Returned runs: %w", err)
		return result{outcome: abandoned, server: r.server, err: errors.Join(r.err, err)}
	}
	return r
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
	for i := range o.parts {
		part := &o.parts[i]
		part.bounced = false
		if part.key == nil {
			continue
		}
		if err := part.key.Close(); err != nil {
			failure = err
		} else {
			part.key = nil
		}
	}
	for _, bounce := range o.bounceBuffers {
		if bounce != nil {
			o.session.bouncePool.put(bounce)
		}
	}
	clear(o.bounceBuffers[:])
	if failure != nil {
		return failure
	}
	o.session = nil
	reclaimable.Add(-1)
	return nil
}

// release gives the buffers back to the caller once every key is revoked, however long that takes.
// It then runs returned, which may be nil.
func (o *heldOffer) release(returned func()) {
	if o != nil {
		for o.revoke() != nil {
			// The end of the loop revokes every key. But the loop ends after Client.Close, so
			// Close must not wait for this offer.
			o.unblockClose()
			time.Sleep(maxRetryPause)
		}
		for i := range o.parts {
			_ = o.parts[i].held.Close() // A hold has no key, so closing it cannot fail.
		}
		o.unblockClose()
	}
	if returned != nil {
		returned()
	}
}

func (o *heldOffer) unblockClose() {
	if o.blocksClose {
		o.blocksClose = false
		o.client.running.Done()
	}
}
