//go:build linux

package soft

import (
	"sync"
	"time"
)

// timeouts bound every wait on a peer.
type timeouts struct {
	// request and reply bound the two halves of a handshake, as siw does.
	request, reply time.Duration
	// crowded replaces request while other clients need the place.
	crowded time.Duration
	// unaccepted is how long a server's stack may take to accept a TCP connection.
	unaccepted time.Duration
	// shortage is how long clients wait for the listener's process to have a descriptor again.
	shortage time.Duration
	// report is the least interval between a listener's reports of failures.
	report time.Duration
	// stall is how long a message may stay unfinished with no new segment.
	stall time.Duration
	// firstWord is how long an acceptor stays silent for a foreign client:
	// siw fails if it finds bytes behind the reply.
	firstWord time.Duration
	// nudge is when a silent foreign server gets an empty WRITE: siw can
	// overlook what arrives just after its reply until more comes.
	nudge time.Duration
	// rnr is the length of one receiver-not-ready retry, as the CM sets it on InfiniBand.
	rnr time.Duration
	// linger is how long a closed connection keeps sending what had completed.
	// The event of a Disconnect waits for that, unless the peer takes nothing for patience.
	linger, patience time.Duration
	// repost is how long datagrams wait after a receive queue has run dry.
	repost time.Duration
	// resend is the first interval between a datagram lookup's tries.
	resend time.Duration
}

func defaultTimeouts() timeouts {
	return timeouts{
		request: 5 * time.Second, reply: 10 * time.Second, stall: 30 * time.Second,
		crowded: 250 * time.Millisecond, unaccepted: time.Second, shortage: time.Second, report: time.Second,
		firstWord: 300 * time.Millisecond, nudge: 200 * time.Millisecond, rnr: 655 * time.Millisecond,
		linger: 30 * time.Second, patience: 2 * time.Second,
		repost: 100 * time.Millisecond, resend: 100 * time.Millisecond,
	}
}

// alarm is a timer whose owner's lock guards it. Once stopped, it does not ring.
type alarm struct {
	timer *time.Timer
}

func (a *alarm) running() bool { return a.timer != nil }

// set replaces any earlier setting. Ring runs with mu held.
func (a *alarm) set(after time.Duration, mu *sync.Mutex, ring func()) {
	a.stop()
	var timer *time.Timer
	timer = time.AfterFunc(after, func() {
		mu.Lock()
		defer mu.Unlock()
		if a.timer == timer {
			a.timer = nil
			ring()
		}
	})
	a.timer = timer
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
		a.timer = nil
	}
}
