package reactor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// On InfiniBand and RoCE, Linux repeats an unanswered disconnect request about every 5 s, but only
// while its id exists.
const (
	// DisconnectWait is how long the peer's CM is given to answer one disconnect request.
	DisconnectWait = time.Second
	// OneRepeatWait also covers the answer to the first repeat.
	OneRepeatWait = 7 * time.Second
	// RepeatsWait covers several repeats.
	RepeatsWait = 30 * time.Second
)

// Linger takes over the id of a connection that has ended before the peer's CM has answered. An
// InfiniBand or RoCE id that was destroyed at once would not repeat a lost disconnect request, and
// its peer would never hear of the end.
//
// The id is destroyed at its next final event, or after limit. A shutdown lowers that limit to
// inShutdown, and the end of the shutdown's context lowers it to DisconnectWait.
//
// Reactor only. The caller must be a member that has not left, so that the loop is still running.
func (r *Reactor) Linger(id *cmevents.ID, limit, inShutdown time.Duration) {
	lingering := &lingeringID{reactor: r, id: id, inShutdown: inShutdown, began: time.Now(), limit: limit}
	// The id is added to the members directly, because Join would refuse it during a shutdown.
	r.members.mu.Lock()
	r.members.all[lingering] = struct{}{}
	r.members.mu.Unlock()
	lingering.timer = r.After(limit, lingering.end)
	lingering.followShutdown()
	r.RouteCM(id, lingering)
}

// lingeringID is the CMHandler and the Member that stands for such an id. Its fields belong to the
// reactor.
type lingeringID struct {
	reactor    *Reactor
	id         *cmevents.ID
	inShutdown time.Duration

	// timer fires when limit has passed since began. It is nil once the id is being destroyed.
	timer *time.Timer
	began time.Time
	limit time.Duration
}

// CMEvent ends the wait, unless the event says that the connection has only now been established.
// In that case it disconnects, and waits for the answer to that.
func (l *lingeringID) CMEvent(event cmevents.Event) {
	if event.Type != cmevents.EventEstablished {
		l.end()
		return
	}
	if l.timer != nil {
		l.began = time.Now()
		l.limit = RepeatsWait
		l.timer.Reset(l.limit)
		l.followShutdown()
		l.reactor.Lanes.Teardown.Go(func() { _ = l.id.BeginDisconnect() })
	}
}

// followShutdown lowers the limit as far as the state of the loop's shutdown asks.
func (l *lingeringID) followShutdown() {
	limit := l.limit
	switch {
	case l.reactor.members.ranOutOfTime():
		limit = min(limit, DisconnectWait)
	case l.reactor.Closing():
		limit = min(limit, l.inShutdown)
	}
	if l.timer != nil && limit < l.limit {
		l.limit = limit
		l.timer.Reset(limit - time.Since(l.began))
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

// Shutdown lowers the limit.
func (l *lingeringID) Shutdown() { l.reactor.Post(l.followShutdown) }

// Abort lowers the limit further.
func (l *lingeringID) Abort(error) { l.reactor.Post(l.followShutdown) }
