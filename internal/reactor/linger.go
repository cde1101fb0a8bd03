package reactor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// DisconnectWait is how long the peer's CM is given to answer a disconnect.
const DisconnectWait = time.Second

// lingerer is an id whose connection has ended before the peer's CM has answered.
type lingerer struct {
	r     *Reactor
	id    *cmevents.ID
	timer *time.Timer
}

// Linger takes over id and destroys it at its next final event, or after limit.
// An InfiniBand or RoCE id that is destroyed no longer repeats a disconnect
// request that was lost, and its peer would never hear of the end.
//
// Reactor only, and only from a member that has not left.
func (r *Reactor) Linger(id *cmevents.ID, limit time.Duration) {
	l := &lingerer{r: r, id: id}
	r.members.mu.Lock()
	r.members.all[l] = struct{}{}
	r.members.mu.Unlock()
	l.timer = r.After(limit, l.end)
	r.Route(id, l)
}

func (l *lingerer) CMEvent(e cmevents.Event) {
	if e.Type != cmevents.EventEstablished {
		l.end()
	} else if l.timer != nil {
		l.timer.Reset(DisconnectWait)
		l.r.Lanes.Teardown.Go(func() { _ = l.id.BeginDisconnect() })
	}
}

func (l *lingerer) end() {
	if l.timer == nil {
		return
	}
	l.timer.Stop()
	l.timer = nil
	l.r.Lanes.Blocking.Go(func() {
		l.r.CloseID(l.id)
		l.r.Leave(l)
	})
}

// It ends by itself soon enough, and an abort would not be faster.
func (*lingerer) Shutdown()   {}
func (*lingerer) Abort(error) {}
