//go:build linux

package engine

import "sync/atomic"

const (
	// Each Drive counts 1 towards epollEvery, and 1 more for each ring that it polls and for every
	// bytesPerCount that it reads.
	epollEvery    = 128
	bytesPerCount = 256
	// After epoll has reported a socket, eagerEpolls Drives in a row ask it again.
	eagerEpolls = 64
)

// epollPace decides which Drives ask epoll while rings are listed. Asking takes longer than a
// message through a ring does, so most Drives leave it out for as long as the sockets are quiet.
//
// The engine's serving lock guards it, but any goroutine may use its atomic fields.
type epollPace struct {
	// since counts towards epollEvery, and eager counts down from eagerEpolls.
	since int
	eager atomic.Int32
	// ownerIsSlow is the pump's finding that Drives come too seldom for any to leave epoll out.
	ownerIsSlow atomic.Bool
}

func (p *epollPace) isDue() bool { return p.since >= epollEvery || p.isEager() || p.ownerIsSlow.Load() }

// isEager reports whether a socket has been ready lately.
func (p *epollPace) isEager() bool { return p.eager.Load() > 0 }

func (p *epollPace) noteRings(polled, bytesRead int) { p.since += 1 + polled + bytesRead/bytesPerCount }

func (p *epollPace) noteEpoll() {
	p.since = 0
	if p.isEager() {
		p.eager.Add(-1)
	}
}

func (p *epollPace) noteSocket() { p.eager.Store(eagerEpolls) }
