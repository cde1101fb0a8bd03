package cmevents

import "github.com/rdmaloop/rdmaloop/internal/provider"

// quickID is the value in the handle of an ID whose calls never wait (see provider.QuickID). A type
// of its own keeps its methods out of the public API.
type quickID ID

// CatchEvent keeps the id's next event off its channel, until CaughtEvent is called.
func (q *quickID) CatchEvent() { q.inner.(provider.QuickID).CatchEvent() }

// CaughtEvent returns the event that has come since CatchEvent, or false if none was caught.
func (q *quickID) CaughtEvent() (Event, bool) {
	raw := q.inner.(provider.QuickID).CaughtEvent()
	if raw == nil {
		return Event{}, false
	}
	// Only a connect request needs fetchMu to be decoded, and a listener catches no events.
	return q.channel.Load().decode(raw), true
}
