package qpactor

import (
	"fmt"

	"go.uber.org/zap"
)

// This file has what an actor does about a buffer that is not registered with its device. If the
// buffer's region can be pinned there, the outbox waits while a lane does that. Otherwise host
// memory is copied, and device memory is refused.

func (c *core) memory() Memory { return Memory{device: c.device, loop: c.loop} }

// pinLocked starts to pin the region of a held buffer that is not registered with the device. If it
// reports true, a flush follows once that has been tried. Otherwise the bytes must be copied, and
// the error says if they cannot be. Reactor only.
func (c *core) pinLocked(b *Buffer) (isPinning bool, err error) {
	region := b.owner().region
	if region == nil || b.Len() == 0 {
		return false, nil
	}
	if cause := region.checkPinnable(c.memory()); cause != nil {
		return false, c.unreachable(b, cause)
	}
	if c.isPinning {
		return true, nil
	}
	c.isPinning = true
	pin := func() error {
		_, err := region.ensureRegistered(c.memory())
		return err
	}
	// Pinning a large region can take seconds, and all its first users wait for the one call. On a
	// narrow lane they would hold up other work.
	c.runOnLane(c.reactor.Lanes.Blocking, pin, c.pinEnded)
	return true, nil
}

func (c *core) pinEnded(err error) {
	if err != nil {
		c.reactor.Log.Warn("could not pin a region", zap.Stringer("actor", c.transport), zap.Error(err))
	}
	c.isPinning = false
	c.scheduleFlush()
}

// checkPinnable returns an error if b, which is not registered with the device, has device bytes
// and will not be pinned either.
func (c *core) checkPinnable(b *Buffer) error {
	if !b.hasDeviceBytes() {
		return nil
	}
	return c.unreachable(b, b.owner().region.checkPinnable(c.memory()))
}

// checkReadable returns an error if b has device bytes that the device will not be able to read.
func (c *core) checkReadable(b *Buffer) error {
	if !b.hasDeviceBytes() {
		return nil
	}
	if _, inPlace := b.asSource(c.device); inPlace {
		return nil
	}
	return c.checkPinnable(b)
}

// checkDeviceParts returns an error if one of the parts has been released, or can be neither sent
// in place nor copied.
func (c *core) checkDeviceParts(parts []Buffer) error {
	for i := range parts {
		if !parts[i].isUsable() {
			return ErrReleased
		}
		if err := c.checkReadable(&parts[i]); err != nil {
			return err
		}
	}
	return nil
}

// unreachable returns the error for a buffer that cause keeps from being pinned. It returns nil if
// there is no cause, or if a copy will do.
func (c *core) unreachable(b *Buffer, cause error) error {
	if cause == nil || !b.hasDeviceBytes() {
		return nil
	}
	return fmt.Errorf("%w: %w", cannotCopy("%s cannot use this region in place", c.device.Info.Name), cause)
}

// unexpectedIn returns how many bytes count as unexpected if b is copied for lack of a
// registration.
func unexpectedIn(b *Buffer) int {
	if b.expectsNoCopy() {
		return b.Len()
	}
	return 0
}

func (c *core) countUnexpectedCopy(bytes int) {
	if bytes > 0 {
		c.reactor.Counters.UnexpectedCopyBytes.Add(uint64(bytes))
	}
}
