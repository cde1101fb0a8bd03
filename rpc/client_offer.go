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

const (
	// On a device that pins memory a key takes two system calls, and a part under this size is cheaper to copy.
	leastPinnedPart = 64 << 10
	// Elsewhere a key is cheap. But an offer of more than fewParts gains by having those under leastScatteredPart joined.
	fewParts           = 16
	leastScatteredPart = 8 << 10
)

// borrowers counts the open loans and the idle stages of all clients, since they share the process's limit on
// registered memory. Each will give its memory back, so while there are any a call at that limit can wait.
var borrowers atomic.Int32

// loan is a call's offer, from the moment of the call until it is returned. It holds the caller's
// buffers throughout, and opens them to a server for each attempt. A nil loan is a call with no offer.
type loan struct {
	client *Client
	parts  []lentPart
	// err is why the buffers could not be held.
	err error
	// awaited is set while Client.Close would wait for the loan.
	awaited bool

	// These are set while the loan is open. There is a stage for each set of rights that staged parts have.
	session *clientSession
	stages  [readAndWrite + 1]*stage
}

// lentPart is one of an offer's buffers.
type lentPart struct {
	buffer qpactor.Buffer
	// held keeps the memory, and gives its bytes even after their owner has closed or released them.
	held   *qpactor.Region
	rights qpactor.Rights

	// While the loan is open a part has a key of its own, or is staged at offset, or goes under its region's key.
	key    *qpactor.Region
	staged bool
	offset int
}

// hold never waits, and asks nothing of a device.
func (c *Client) hold(offer []qpactor.Buffer) *loan {
	if len(offer) == 0 {
		return nil
	}
	l := &loan{client: c}
	if len(offer) > MaxOffer {
		l.err = fmt.Errorf("%w: it offers %d parts, and the limit is %d", qpactor.ErrTooLarge, len(offer), MaxOffer)
		return l
	}
	l.parts = make([]lentPart, 0, len(offer))
	for i, buffer := range offer {
		if uint64(buffer.Len()) > largestPart {
			l.err = fmt.Errorf("offer part %d: %w: a part has under 4 GiB; offer it in several", i, qpactor.ErrTooLarge)
			break
		}
		if buffer.Len() == 0 {
			continue
		}
		held, err := qpactor.Memory{}.Grant(buffer, 0)
		if err != nil {
			l.err = fmt.Errorf("offer part %d: %w", i, err)
			break
		}
		l.parts = append(l.parts, lentPart{buffer: buffer, held: held})
	}
	return l
}

// holds reports whether the loan is still that of the offer, in which a hook may have replaced any part.
func (l *loan) holds(offer []qpactor.Buffer) bool {
	if l == nil {
		return len(offer) == 0
	}
	rest := l.parts
	for _, buffer := range offer {
		if buffer.Len() == 0 {
			continue
		}
		if len(rest) == 0 || !rest[0].is(buffer) {
			return false
		}
		rest = rest[1:]
	}
	return len(rest) == 0 && l.err == nil
}

// is reports whether buffer, which is not empty, is the part. Its owner may release it at any moment, and then it shows no bytes.
func (p *lentPart) is(buffer qpactor.Buffer) bool {
	if buffer.Len() != p.buffer.Len() || buffer.Rights() != p.buffer.Rights() {
		return false
	}
	if data := buffer.Bytes(); data != nil {
		return &data[0] == &p.held.Bytes()[0]
	}
	return p.buffer.Bytes() == nil
}

// begin gives the parts their rights, or says why the offer cannot be lent.
func (l *loan) begin(rights qpactor.Rights) error {
	switch {
	case l == nil:
		return nil
	case l.err != nil:
		return l.err
	case rights&^readAndWrite != 0:
		return fmt.Errorf("Request.OfferRights is %#x; give AllowRead, AllowWrite, both or none", uint8(rights))
	}
	for i := range l.parts {
		part := &l.parts[i]
		part.rights = cmp.Or(rights, part.buffer.Rights()&readAndWrite, readAndWrite)
	}
	c := l.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fatal == nil {
		l.awaited = true
		c.running.Add(1)
	}
	return c.fatal
}

// stagedAtMost returns how many bytes of an offer are staged on any device that has keys to spare.
func stagedAtMost(offer []qpactor.Buffer) (size int) {
	for i := range offer {
		if offer[i].Len() < leastPinnedPart {
			size += offer[i].Len()
		}
	}
	return size
}

// open returns the descriptors for a server of s, which is a peer of memory, or else the result of the attempt.
func (l *loan) open(s *clientSession, memory qpactor.Memory) ([]qpactor.Remote, result) {
	l.session = s
	alone := borrowers.Add(1) == 1
	offer, err := l.describe(memory)
	alone = alone && borrowers.Load() == 1
	switch {
	case err == nil:
		return offer, result{}
	case s.isRetired():
		// The connection's device may be what has gone.
		return nil, result{fate: misdirected, err: err}
	case errors.Is(err, syscall.ENOMEM) && !alone:
		return nil, result{fate: cramped, err: err}
	}
	return nil, result{fate: failedUnrun, err: err}
}

func (l *loan) describe(memory qpactor.Memory) ([]qpactor.Remote, error) {
	least := 0
	if memory.Device().Info().Capabilities.Has(verbs.CapPinsMemory) {
		least = leastPinnedPart
	} else if len(l.parts) > fewParts {
		least = leastScatteredPart
	}
	offer := make([]qpactor.Remote, len(l.parts))
	var stageSizes [len(l.stages)]int
	for i := range l.parts {
		part := &l.parts[i]
		if l.client.config.ShareRegionKeys && part.shareKey(memory, &offer[i]) {
			continue
		}
		if part.buffer.Len() >= least && part.makeKey(memory, &offer[i]) {
			continue
		}
		part.staged, part.offset = true, stageSizes[part.rights]
		stageSizes[part.rights] += part.buffer.Len()
	}
	for rights, size := range stageSizes {
		if size == 0 {
			continue
		}
		var err error
		if l.stages[rights], err = l.session.staging.get(memory, size, qpactor.Rights(rights)); err != nil {
			return nil, fmt.Errorf("lend an offer, which needs registered memory of its own unless ClientConfig.ShareRegionKeys is set: %w", err)
		}
	}
	return l.stage(offer), nil
}

// shareKey describes the part under its region's key, if there is one that has the rights.
func (p *lentPart) shareKey(memory qpactor.Memory, into *qpactor.Remote) bool {
	remote, err := p.buffer.RemoteOn(memory)
	if err != nil || remote.Rights&p.rights != p.rights {
		return false
	}
	remote.Rights = p.rights
	*into = remote
	return true
}

// makeKey describes the part under a key of its own. Memory that the device will not take, such as a mapped file, can still be copied.
func (p *lentPart) makeKey(memory qpactor.Memory, into *qpactor.Remote) bool {
	key, err := memory.Grant(p.held.Buffer(0, p.buffer.Len()), p.rights|p.buffer.Rights()&qpactor.AllowRelaxedOrdering)
	if err != nil {
		return false
	}
	p.key, *into = key, key.Remote()
	return true
}

// stage copies the staged parts in, and completes the offer with their descriptors. Neighbours share one, so the server moves them at once.
func (l *loan) stage(offer []qpactor.Remote) []qpactor.Remote {
	joined := offer[:0]
	var previous *stage
	for i, remote := range offer {
		part := &l.parts[i]
		if !part.staged {
			joined, previous = append(joined, remote), nil
			continue
		}
		in := l.stages[part.rights]
		remote = in.fill(part.offset, part.held.Bytes())
		if in == previous && joined[len(joined)-1].Length+remote.Length <= largestPart {
			joined[len(joined)-1].Length += remote.Length
		} else {
			joined, previous = append(joined, remote), in
		}
	}
	return joined
}

// settle closes the loan after an attempt that came to r, and returns what that comes to now.
func (l *loan) settle(r result, returned func()) result {
	if r.fate == replied || r.fate == failedPerhapsRun {
		if err := l.copyBack(); err != nil {
			r.fate, r.err = failedPerhapsRun, errors.Join(r.err, err)
		}
	}
	if err := l.close(); err != nil {
		go l.end(returned)
		return result{fate: abandoned, server: r.server, err: errors.Join(r.err, fmt.Errorf("the offer stays lent until Request.Returned runs: %w", err))}
	}
	return r
}

// copyBack gives the caller what the server has written to the staged parts.
func (l *loan) copyBack() error {
	for i := range l.parts {
		if part := &l.parts[i]; part.staged && part.rights&qpactor.AllowWrite != 0 {
			if err := l.stages[part.rights].copyChanges(part.held.Bytes(), part.offset); err != nil {
				return err
			}
		}
	}
	return nil
}

// close takes the offer away from the server. After an error some key still works, and it must be repeated.
func (l *loan) close() (err error) {
	if l.session == nil {
		return nil
	}
	for i := range l.parts {
		part := &l.parts[i]
		part.staged = false
		if part.key == nil {
			continue
		}
		if failure := part.key.Close(); failure != nil {
			err = failure
		} else {
			part.key = nil
		}
	}
	for _, used := range l.stages {
		if used != nil {
			l.session.staging.put(used)
		}
	}
	clear(l.stages[:])
	if err == nil {
		l.session = nil
		borrowers.Add(-1)
	}
	return err
}

// end gives the buffers back to the caller, and then runs returned, which may be nil.
func (l *loan) end(returned func()) {
	if l != nil {
		for l.close() != nil {
			// The end of the loop revokes every key, and that comes after Client.Close.
			l.stopAwaiting()
			time.Sleep(lastRetry)
		}
		for i := range l.parts {
			_ = l.parts[i].held.Close() // It has no key, and cannot fail.
		}
		l.stopAwaiting()
	}
	if returned != nil {
		returned()
	}
}

func (l *loan) stopAwaiting() {
	if l.awaited {
		l.awaited = false
		l.client.running.Done()
	}
}
