package reactor

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// cmBudget bounds how long the reactor reads one CM channel before it turns to other work. It
	// is a time and not a count, because some events are slow: librdmacm moves a dialler's QP to
	// RTS inside the fetch.
	cmBudget = 500 * time.Microsecond
	// cmBackOff is how long a channel is left alone after a failed fetch, so that one which always
	// fails does not make the reactor spin.
	cmBackOff = 100 * time.Millisecond
)

// CMHandler receives the events of a CM id.
type CMHandler interface {
	// CMEvent runs on the reactor, and must not block.
	CMEvent(event cmevents.Event)
}

// connectionManager holds the loop's CM channels, and the handler of each id. The field first never
// changes after openCM. Any goroutine may use the other fields under mu.
type connectionManager struct {
	first *cmevents.Channel

	mu       sync.Mutex
	channels []*cmevents.Channel
	// An *ID is a safe key: unlike a C address, it is not reused while an event still refers to it.
	routes map[*cmevents.ID]CMHandler
}

func (r *Reactor) openCM() (err error) {
	r.cm.routes = map[*cmevents.ID]CMHandler{}
	r.cm.first, err = r.NewChannel()
	return err
}

// NewChannel adds a CM channel, which the reactor reads and in the end closes. Any goroutine may
// call it.
func (r *Reactor) NewChannel() (*cmevents.Channel, error) {
	channel, err := cmevents.NewChannel(r.Provider)
	if err != nil {
		return nil, err
	}
	channel.OnAcceptFailure(r.reportAcceptFailure)
	r.cm.mu.Lock()
	defer r.cm.mu.Unlock()
	reader := &channelReader{reactor: r, channel: channel}
	reader.source = &source{reactor: r, fd: channel.FD(), ready: reader.read}
	if err := reader.source.add(sys.Readable); err != nil {
		return nil, errors.Join(fmt.Errorf("watch CM channel: %w", err), channel.Close())
	}
	r.cm.channels = append(r.cm.channels, channel)
	return channel, nil
}

func (r *Reactor) reportAcceptFailure(failure cmevents.AcceptFailure) {
	r.Counters.DroppedHandshakes.Add(uint64(failure.Dropped))
	r.Counters.AcceptFailures.Add(uint64(failure.Failed))
	r.Log.Warn("clients could not reach a listener",
		zap.Stringer("address", failure.Listener.LocalAddr()),
		zap.Int("dropped", failure.Dropped),
		zap.Int("failed", failure.Failed),
		zap.Error(failure.Err))
}

// Channel returns the channel on which the loop makes its ids. Any goroutine may call it.
func (r *Reactor) Channel() *cmevents.Channel { return r.cm.first }

// NewID makes an id on the loop's channel, which the caller must give to CloseID in the end. It
// fails once a shutdown has begun. Any goroutine may call it.
func (r *Reactor) NewID(space cmevents.PortSpace) (*cmevents.ID, error) {
	if r.Closing() {
		return nil, ErrClosed
	}
	return r.cm.first.NewID(space)
}

// RouteCM sends the id's events to handler. Call it before anything that can raise an event. Any
// goroutine may call it.
func (r *Reactor) RouteCM(id *cmevents.ID, handler CMHandler) {
	r.cm.mu.Lock()
	defer r.cm.mu.Unlock()
	r.cm.routes[id] = handler
}

// UnrouteCM has the id's later events dropped, and its later connect requests refused. Any
// goroutine may call it.
func (r *Reactor) UnrouteCM(id *cmevents.ID) {
	r.cm.mu.Lock()
	defer r.cm.mu.Unlock()
	delete(r.cm.routes, id)
}

// CloseID stops routing the id's events, and destroys the id. That can wait for the peer, so call
// it on the Blocking lane.
func (r *Reactor) CloseID(id *cmevents.ID) {
	r.UnrouteCM(id)
	if err := id.Close(); err != nil {
		r.Log.Warn("could not destroy a CM id", zap.Error(err))
	}
}

// Refuse has a connect request rejected and its id destroyed, on a lane that keeps privateData
// until then. Any goroutine may call it.
func (r *Reactor) Refuse(id *cmevents.ID, privateData []byte) {
	r.Lanes.Blocking.Go(func() {
		// The peer may have left already. Destroying the id refuses it in any case.
		_ = id.Reject(privateData)
		r.CloseID(id)
	})
}

// channelReader serves one CM channel, on the reactor.
type channelReader struct {
	reactor *Reactor
	channel *cmevents.Channel
	source  *source
}

// read fetches and routes events until the channel is empty or cmBudget is spent.
func (reader *channelReader) read(sys.Readiness) {
	began := time.Now()
	for {
		event, ok, err := reader.channel.Next()
		if err != nil {
			reader.fetchFailed(err)
		}
		if !ok {
			return
		}
		reader.reactor.routeCMEvent(event)
		if time.Since(began) >= cmBudget {
			return
		}
	}
}

// routeCMEvent gives an event to the handler of its id. A connect request brings a new id, so it
// goes to the handler of its listener.
func (r *Reactor) routeCMEvent(event cmevents.Event) {
	r.periodic.midExchange = true
	r.Counters.CMEvents.Add(1)
	isRequest := event.Type == cmevents.EventConnectRequest
	id := event.ID
	if isRequest {
		id = event.Listener
	}
	r.cm.mu.Lock()
	handler := r.cm.routes[id]
	r.cm.mu.Unlock()
	if handler != nil {
		handler.CMEvent(event)
	} else if isRequest {
		// The listener has gone, so the request is refused, with no private data.
		r.Refuse(event.ID, nil)
	}
}

func (reader *channelReader) fetchFailed(err error) {
	source := reader.source
	if errors.Is(err, net.ErrClosed) {
		source.forget()
		return
	}
	reader.reactor.Log.Warn("could not fetch a CM event; trying again shortly", zap.Error(err))
	// OneShot alone asks for no condition, so the channel stays in the set and falls silent.
	_ = source.Want(sys.OneShot)
	reader.reactor.After(cmBackOff, func() { _ = source.Want(sys.Readable) })
}

func (r *Reactor) closeCM() (err error) {
	r.cm.mu.Lock()
	channels := r.cm.channels
	r.cm.mu.Unlock()
	for _, channel := range channels {
		err = errors.Join(err, channel.Close())
	}
	return err
}
