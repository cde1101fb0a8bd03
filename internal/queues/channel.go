package queues

import (
	"fmt"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// All of this file runs on the reactor. It serves a device's completion channel.

func (d *Device) readChannel(sys.Readiness) {
	// Each CQ has at most one event outstanding.
	for range max(len(d.polled), 1) {
		fired, ok, err := d.channel.Next()
		if err != nil {
			d.Fail(fmt.Errorf("device %s: %w", d.Info.Name, err))
		}
		if !ok {
			return
		}
		for _, cq := range d.polled {
			if cq.verbs == fired {
				cq.armed = false
				cq.heat()
			}
		}
	}
}

// Mute stops watching the channels whose CQs are all being polled anyway. One that stays
// readable under load would wake a thread in Go's poller again and again.
func (s *Set) Mute() {
	for _, d := range s.attached {
		if d.muted || d.channelSource == nil || slices.ContainsFunc(d.polled, func(cq *completionQueue) bool { return !cq.hot }) {
			continue
		}
		d.muted = d.channelSource.Want(d.mutedWant()) == nil
		if d.muted && d.holder != nil {
			d.holder.HoldEvents()
		}
	}
}

// mutedWant is what a muted channel is watched for. The kernel's does not say why it wakes its watchers, so it stirs an epoll
// set that it is in at all. One that holds events is itself a set of sockets, all of which Linux would walk to add it again.
func (d *Device) mutedWant() sys.Readiness {
	if d.holder != nil {
		return sys.OneShot
	}
	return 0
}

// AwaitMuted blocks until a muted channel has an event, which it fetches, or one of with is readable, or limit has passed.
func (s *Set) AwaitMuted(with *sys.Readers, limit time.Duration) {
	for _, d := range s.attached {
		if !d.muted {
			continue
		}
		with.Add(d.channel.FD())
		if d.holder != nil && d.holder.ReleaseEvents() {
			limit = 0
		}
	}
	with.Block(limit)
	for _, d := range s.attached {
		if !d.muted {
			continue
		}
		if d.holder != nil {
			d.holder.HoldEvents()
		}
		d.readChannel(sys.Readable)
	}
}

// Unmute undoes Mute. It fetches the events that came meanwhile, which would end a sleep at once.
func (s *Set) Unmute() {
	for _, d := range s.attached {
		if !d.muted {
			continue
		}
		d.muted = false
		if d.holder == nil || d.holder.ReleaseEvents() {
			d.readChannel(sys.Readable)
		}
		// The reading may have found that the device has gone.
		if d.channelSource == nil {
			continue
		}
		if err := d.channelSource.Want(sys.Readable); err != nil {
			d.Fail(fmt.Errorf("watch device %s: %w", d.Info.Name, err))
		}
	}
}
