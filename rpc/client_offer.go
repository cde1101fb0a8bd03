package rpc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

const readAndWrite = qpactor.AllowRead | qpactor.AllowWrite

// heldOffer is a call's Request.Offer, from the start of the call until the offer is returned. A
// nil *heldOffer stands for a call with no offer.
//
// It holds the caller's buffers from holdOffer to release. In between, each attempt exposes them to
// one server, and revokes that access when the attempt ends: see client_offer_keys.go.
type heldOffer struct {
	client *Client
	parts  []offerPart
	// err says why the buffers could not be held.
	err error
	// blocksClose is set while the offer is counted in Client.running.
	blocksClose bool

	// session is the session whose server can reach the offer, or nil if it is not exposed.
	session *clientSession
	// sets describes the offer for each device on which it is exposed, and keys has the
	// registrations that were made for that.
	sets []keySet
	keys []*qpactor.Region
	// bounceBuffers are indexed by rights, because a key has only one set of them.
	bounceBuffers [readAndWrite + 1]*bounceBuffer

	// The lists begin in these arrays, so that the usual offer of one part allocates none of them.
	firstPart [1]offerPart
	firstSet  [1]keySet
	firstKey  [1]*qpactor.Region
}

// offerPart is one of an offer's buffers.
type offerPart struct {
	buffer qpactor.Buffer
	// held keeps the buffer's memory, and gives its bytes even after their owner has closed the
	// region or released the buffer.
	held   *qpactor.Region
	rights qpactor.Rights

	// While the offer is exposed, a part is either reached in place under a key, or is copied into
	// a bounce buffer at bounceOffset. That choice holds for all devices.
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
	o.parts = slices.Grow(o.firstPart[:0], len(buffers))
	o.sets = o.firstSet[:0]
	o.keys = o.firstKey[:0]
	for i, buffer := range buffers {
		if uint64(buffer.Len()) > maxPartSize {
			return fmt.Errorf("offer part %d: %w: a part has under 4 GiB; offer it in several", i, qpactor.ErrTooLarge)
		}
		if buffer.Len() == 0 {
			continue
		}
		held, err := holdBuffer(buffer)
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
		if len(rest) == 0 || !rest[0].buffer.Equal(buffer) {
			return false
		}
		rest = rest[1:]
	}
	return len(rest) == 0 && o.err == nil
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
