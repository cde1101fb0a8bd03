// Package timeouts has the rules of an open actor's time limits, as plain values with no lock, link
// or clock. The sweep, which is the reactor's periodic visit to each actor, ticks them with the
// time that has passed and with what the actor has seen since the last tick. They answer which
// limit, if any, has run out.
//
// Conn is for connections, and Endpoint is for datagram endpoints.
package timeouts

import "time"

// Limits is the settings of the same names in qpactor's Config. Zero turns a limit off.
type Limits struct {
	Peer  time.Duration
	Idle  time.Duration
	Stall time.Duration
	Close time.Duration
}

// Expiry says which limit has run out.
type Expiry uint8

const (
	// None means that all limits still hold.
	None Expiry = iota
	// MessageUnfinished means that the peer has left a message unfinished for Limits.Stall.
	MessageUnfinished
	// PeerSilent means that the peer has sent nothing for Limits.Peer, though it was pinged.
	PeerSilent
	// SendsStalled means that sending has been blocked, with no progress, for Limits.Stall.
	SendsStalled
	// Idle means that no message has moved for Limits.Idle.
	Idle
	// CloseStalled means that a graceful close has made no progress for Limits.Close.
	CloseStalled
)

// stopwatch measures how long a condition has held without a break.
type stopwatch time.Duration

// tick adds elapsed if the condition holds, and otherwise starts again. It returns the total.
func (s *stopwatch) tick(holds bool, elapsed time.Duration) time.Duration {
	if holds {
		*s += stopwatch(elapsed)
	} else {
		*s = 0
	}
	return time.Duration(*s)
}

// nearlyReached reports whether the next tick could come after the limit. It is for limits that
// promise an end "within" their time. The sweep ticks about twenty times in a limit (sweepsPerLimit
// in package reactor), and may be one tick late, so the margin is a tenth.
func nearlyReached(waited, limit time.Duration) bool {
	return limit > 0 && waited >= limit-limit/10
}

// fullyReached is for limits that promise to wait for at least their time.
func fullyReached(waited, limit time.Duration) bool { return limit > 0 && waited >= limit }

// Shortest returns the shortest of the limits that are not zero, or zero if all are.
func Shortest(limits ...time.Duration) (shortest time.Duration) {
	for _, limit := range limits {
		if limit > 0 && (shortest == 0 || limit < shortest) {
			shortest = limit
		}
	}
	return shortest
}
