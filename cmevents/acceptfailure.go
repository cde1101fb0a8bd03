package cmevents

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// AcceptFailure summarizes the clients that a listener lost before they became connect requests.
// Only the embedded provider, verbs.Soft, reports these, because it accepts TCP connections itself.
// It reports the first failure at once, and further ones at most once a second.
type AcceptFailure struct {
	Listener *ID
	// Dropped counts the clients that stayed silent, or sent something other than a request.
	Dropped int
	// Failed counts the accepts that failed, for example because the process is out of descriptors.
	Failed int
	// Err is the latest failure or, if there was none, why the latest client was dropped.
	Err error
}

// OnAcceptFailure sets the function that is told of the accept failures of the channel's listeners.
// It runs inside [Channel.Next] and [Channel.Wait], so it must not block, use the channel or close
// an id.
func (c *Channel) OnAcceptFailure(report func(AcceptFailure)) {
	c.fetchMu.Lock()
	defer c.fetchMu.Unlock()
	c.onAcceptFailure = report
}

// reportAcceptFailure hands the event to the user's function. The caller holds c.fetchMu.
func (c *Channel) reportAcceptFailure(raw *provider.Event) {
	f, ok := errors.AsType[*provider.AcceptFailure](raw.Cause)
	listener := openID(raw.ID)
	if ok && listener != nil && c.onAcceptFailure != nil {
		c.onAcceptFailure(AcceptFailure{Listener: listener, Dropped: f.Dropped, Failed: f.Failed, Err: f.Err})
	}
}
