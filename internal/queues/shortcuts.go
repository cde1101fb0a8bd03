package queues

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// QuickID is a CM id whose calls for an RC connection never wait, so that the reactor may make them
// itself, and take the event that a call raises straight from the id. See provider.QuickID.
type QuickID = interface {
	CatchEvent()
	CaughtEvent() (cmevents.Event, bool)
}

// idShortcuts is what the handle of a CM id holds. Adopter is nil where QPs are so cheap that
// spares would gain nothing.
type idShortcuts = struct {
	Adopter interface{ AdoptQP(*verbs.QP) error }
	Quick   QuickID
}

func shortcutsOf(id *cmevents.ID) idShortcuts { return handle.Get[idShortcuts](id) }

// AsQuick returns id as a QuickID, or nil if its calls may be slow. Any goroutine may call it.
func AsQuick(id *cmevents.ID) QuickID { return shortcutsOf(id).Quick }
