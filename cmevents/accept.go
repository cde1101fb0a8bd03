package cmevents

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// AcceptFailure sums up what kept clients from a listener before they became
// connect requests. Only the embedded provider, which accepts TCP connections
// itself, can tell. It reports the first at once, and then at most once a second.
type AcceptFailure struct {
	Listener *ID
	// Dropped counts the clients that stayed silent, or sent something other than a request.
	Dropped int
	// Failed counts the accepts that failed, as when the process is out of descriptors.
	Failed int
	// Err is the latest failure or, if there was none, why the latest client was dropped.
	Err error
}

// OnAcceptFailure has report called for the channel's listeners, from inside
// [Channel.Next] and [Channel.Wait]. It must not block, or use the channel or close an id.
func (c *Channel) OnAcceptFailure(report func(AcceptFailure)) {
	c.fetching.Lock()
	defer c.fetching.Unlock()
	c.onAcceptFailure = report
}

func (c *Channel) acceptFailed(raw *provider.Event) {
	f, ok := errors.AsType[*provider.AcceptFailure](raw.Cause)
	if listener := lookup(raw.ID); ok && listener != nil && c.onAcceptFailure != nil {
		c.onAcceptFailure(AcceptFailure{Listener: listener, Dropped: f.Dropped, Failed: f.Failed, Err: f.Err})
	}
}
