package qpactor

import "context"

// SendBuffer sends b as one message. If it succeeds, a pooled b is no longer the caller's.
// [Conn.SendParts] says what becomes of each kind of buffer. To wait for room, use
// [Conn.SendPartsContext].
func (c *Conn) SendBuffer(b Buffer) error { return c.sendParts(dontWait, []Buffer{b}) }

// SendParts sends one message that is gathered from up to [MaxParts] parts. It never waits, and
// fails as [Conn.Send] does. What becomes of a part depends on where it came from:
//
//   - A part from [Bytes] is copied before SendParts returns.
//   - A pooled buffer is taken, whole even if the part is a slice of it, and is released when the
//     device is done with it. If SendParts fails, the buffer is still the caller's.
//   - A part of a [Region] stays the region's. Leave its bytes unchanged until a later Flush has
//     succeeded, or else until OnClose.
//
// Parts that are registered with the connection's device are not copied, unless the message is
// small enough to be sent inline or to share a frame with others. Device memory is never copied,
// so a send fails with [errors.ErrUnsupported] where it would have to be.
func (c *Conn) SendParts(parts ...Buffer) error { return c.sendParts(dontWait, parts) }

// SendPartsContext sends a message as [Conn.SendParts] does, but waits for room until ctx ends.
func (c *Conn) SendPartsContext(ctx context.Context, parts ...Buffer) error {
	return c.sendParts(ctx, parts)
}

func (c *Conn) sendParts(ctx context.Context, parts []Buffer) error {
	size, err := sizeOf(parts)
	if err != nil {
		return c.errorOf("send to", err)
	}
	c.actor.Lock()
	defer c.unlockAndPush()
	if anyHasDeviceBytes(parts) {
		if err := c.room.Refusal(); err != nil {
			return err
		}
		if err := c.checkDeviceMessage(parts); err != nil {
			return c.errorOf("send to", err)
		}
	} else if c.outbox.entries.Len() > 0 && c.joinPackWithPartsLocked(parts, size) {
		return nil
	}
	claim, err := c.admitLocked(ctx, size)
	if err != nil {
		return err
	}

	var gathered content
	if c.gatherLocked(&gathered, parts, size) {
		// The connection may have begun to end while the lock was given up.
		err = c.room.Refusal()
	} else {
		err = c.errorOf("send to", ErrReleased)
	}
	if err != nil {
		gathered.resources().Discard(nil)
		c.unclaimLocked(claim)
		return err
	}
	c.enqueueLocked(claim).content = gathered
	releaseAll(parts)
	return nil
}

// gatherLocked fills in a message's content from its parts, and reports false if one of them has
// been released. It gives up the lock if that may take a long copy.
func (c *Conn) gatherLocked(into *content, parts []Buffer, size int) (ok bool) {
	copying := copyOptions{registered: c.deservesRegisteredCopyLocked(size)}
	isQuick := size <= smallMessage || (len(parts) == 1 && !parts[0].ordinary)
	if isQuick {
		return c.gather(into, parts, size, copying)
	}
	c.unlocked(func() { ok = c.gather(into, parts, size, copying) })
	return ok
}
