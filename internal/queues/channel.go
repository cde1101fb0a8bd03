package queues

import (
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file moves CQs between being polled and being armed, and serves the completion channel on
// which an armed CQ announces its next completion. All of it runs on the reactor.

// channelState says whether a completion channel can wake the loop's worker.
type channelState uint8

const (
	channelWatched channelState = iota
	// channelHeld means that the channel is still watched, but that its events are held back.
	channelHeld
	channelUnwatched
)

// Arm arms the active CQs, so that the reactor may sleep, and routes the completions that came
// before the arming. It gives up once it has routed more than limit, so Armed tells whether it
// succeeded.
//
// The caller must not be in a pass. Outside a pass no callback runs, so Arm cannot lose the turn.
// Reactor only.
func (s *Set) Arm(limit int) {
	// Route the completions that a goroutine left behind when it lost the turn.
	s.fetched.emptied = false
	s.fullPolls = 0
	s.Route()

	routed := 0
	for len(s.active) > 0 && routed <= limit {
		last := len(s.active) - 1
		cq := s.active[last]
		if !cq.armed && cq.failure == nil {
			if err := cq.verbs.Arm(); err != nil {
				cq.fail(err)
			}
			cq.armed = true
		}
		cq.active = false
		s.active = s.active[:last]
		// An armed CQ raises no event for the entries that it already had.
		cq.poll()
		routed += int(s.fetched.count)
		s.Route()
		if routed > limit {
			cq.activate()
		}
	}
}

// Armed reports whether a descriptor will announce the next completion of every CQ. Reactor only.
func (s *Set) Armed() bool { return len(s.active) == 0 }

// readChannel fetches the channel's events, and has the CQs that raised them polled.
func (d *Device) readChannel(sys.Readiness) {
	// Each CQ has at most one event outstanding.
	for range max(len(d.attachedCQs), 1) {
		fired, ok, err := d.channel.Next()
		if err != nil {
			d.Fail(fmt.Errorf("device %s: %w", d.Info.Name, err))
		}
		if !ok {
			return
		}
		for _, cq := range d.attachedCQs {
			if cq.verbs == fired {
				cq.armed = false
				cq.activate()
			}
		}
	}
}

// Progressed reports whether bytes have moved through shared memory since the last call. Reactor
// only.
func (s *Set) Progressed() bool {
	var progress uint32
	for _, d := range s.attached {
		if d.eventHolder != nil {
			progress += d.eventHolder.Progress()
		}
	}
	changed := progress != s.progress
	s.progress = progress
	return changed
}

// ActivateAll has every CQ polled, whether it is armed or not. Reactor only.
func (s *Set) ActivateAll() {
	for _, d := range s.attached {
		for _, cq := range d.attachedCQs {
			cq.activate()
		}
	}
}

// UnwatchChannels stops watching each completion channel whose CQs are all being polled anyway. A
// channel that stayed readable under load would wake a thread in Go's poller again and again.
// WatchChannels must come before the reactor relies on the channels again. Reactor only.
func (s *Set) UnwatchChannels() {
	for _, d := range s.attached {
		if d.channelSource != nil && d.allCQsAreActive() {
			d.unwatchChannel()
		}
	}
}

// SilenceChannels keeps the completions that the caller is about to poll for from waking the
// worker. It does what UnwatchChannels does, but with no system call for a device whose traffic is
// all in memory. ActivateAll must come first. Reactor only.
func (s *Set) SilenceChannels() {
	for _, d := range s.attached {
		if d.channelSource == nil || d.channelState != channelWatched {
			continue
		}
		if d.eventHolder != nil && d.eventHolder.InMemory() {
			d.eventHolder.HoldEvents()
			d.channelState = channelHeld
		} else if d.allCQsAreActive() {
			d.unwatchChannel()
		}
	}
}

func (d *Device) unwatchChannel() {
	if d.channelState == channelUnwatched {
		return
	}
	if err := d.channelSource.Want(d.unwatchedReadiness()); err != nil {
		return
	}
	if d.eventHolder != nil && d.channelState == channelWatched {
		d.eventHolder.HoldEvents()
	}
	d.channelState = channelUnwatched
}

func (d *Device) allCQsAreActive() bool {
	for _, cq := range d.attachedCQs {
		if !cq.active {
			return false
		}
	}
	return true
}

// unwatchedReadiness returns what to ask of epoll for a channel that is not to be watched.
func (d *Device) unwatchedReadiness() sys.Readiness {
	if d.eventHolder != nil {
		// This channel stays in the epoll set, and asks for no condition. The channel is itself a
		// set of sockets, all of which Linux would walk if it were added again.
		return sys.OneShot
	}
	// The kernel's channel must leave the set. It does not say why it wakes its watchers, so each
	// of its events disturbs any epoll set that it is in.
	return 0
}

// BlockOnUnwatched blocks until a channel that is not watched has an event, or wake is raised, or
// limit has passed. It then fetches the channels' events. wake must be the same in every call.
// Reactor only.
func (s *Set) BlockOnUnwatched(wake sys.EventFD, limit time.Duration) {
	s.readers.Reset()
	s.readers.Add(int(wake))
	for _, d := range s.attached {
		if d.channelState == channelWatched {
			continue
		}
		d.unwatchChannel()
		s.readers.Add(d.channel.FD())
		if d.eventHolder != nil && d.eventHolder.ReleaseEvents() {
			// An event is already waiting.
			limit = 0
		}
	}
	if !s.waitInChannel(wake, limit) {
		s.readers.Block(limit)
	}
	for _, d := range s.attached {
		if d.channelState == channelWatched {
			continue
		}
		if d.eventHolder != nil {
			d.eventHolder.HoldEvents()
		}
		d.readChannel(sys.Readable)
	}
}

// waitInChannel leaves the wait to the channel, if there is only one and it can wait. That takes a
// quarter less time than a poll(2) of its descriptor, and then a look at its sockets.
func (s *Set) waitInChannel(wake sys.EventFD, limit time.Duration) (waited bool) {
	if len(s.attached) != 1 {
		return false
	}
	d := s.attached[0]
	if d.eventHolder == nil || d.channelState == channelWatched {
		return false
	}
	return d.eventHolder.Wait(int(wake), limit) == nil
}

// WatchChannels undoes UnwatchChannels and SilenceChannels. It first fetches the events that came
// meanwhile, which would otherwise end the next sleep at once. Reactor only.
func (s *Set) WatchChannels() {
	for _, d := range s.attached {
		state := d.channelState
		if state == channelWatched {
			continue
		}
		d.channelState = channelWatched
		if d.eventHolder == nil || d.eventHolder.ReleaseEvents() {
			d.readChannel(sys.Readable)
		}
		// readChannel may have found that the device has failed.
		if state == channelHeld || d.channelSource == nil {
			continue
		}
		if err := d.channelSource.Want(sys.Readable); err != nil {
			d.Fail(fmt.Errorf("watch device %s: %w", d.Info.Name, err))
		}
	}
}
