package reactor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// DisconnectWait is how long the peer's CM is given to answer a disconnect.
const DisconnectWait = time.Second

// Linger takes over the id of a connection that has ended before the peer's CM has answered. It
// destroys the id at its next final event, or after limit. An InfiniBand or RoCE id that was
// destroyed at once would not repeat a lost disconnect request, and its peer would never hear of
// the end.
//
// Reactor only. The caller must be a member that has not left, so that the loop is still running.
func (r *Reactor) Linger(id *cmevents.ID, limit time.Duration) {
	lingering := &lingeringID{reactor: r, id: id}
	// The id is added to the members directly, because Join would refuse it during a shutdown.
	r.members.mu.Lock()
	r.members.all[lingering] = struct{}{}
	r.members.mu.Unlock()
	lingering.timer = r.After(limit, lingering.end)
	r.RouteCM(id, lingering)
}

// lingeringID is the CMHandler and the Member that stands for such an id. Only the reactor touches
// its timer, which is nil once the id is being destroyed.
type lingeringID struct {
	reactor *Reactor
	id      *cmevents.ID
	timer   *time.Timer
}

// CMEvent ends the wait, unless the event says that the connection has only now been established.
// In that case it disconnects, and waits for the answer to that.
func (l *lingeringID) CMEvent(event cmevents.Event) {
	if event.Type != cmevents.EventEstablished {
		l.end()
		return
	}
	if l.timer != nil {
		l.timer.Reset(DisconnectWait)
		l.reactor.Lanes.Teardown.Go(func() { _ = l.id.BeginDisconnect() })
	}
}

func (l *lingeringID) end() {
	if l.timer == nil {
		return
	}
	l.timer.Stop()
	l.timer = nil
	l.reactor.Lanes.Blocking.Go(func() {
		l.reactor.CloseID(l.id)
		l.reactor.Leave(l)
	})
}

// Shutdown does nothing, because the id ends by itself soon enough.
func (*lingeringID) Shutdown() {}

// Abort does nothing, because destroying the id early would be no faster.
func (*lingeringID) Abort(error) {}
