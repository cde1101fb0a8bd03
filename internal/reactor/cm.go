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
	// The budget is a time, because librdmacm moves a dialler's QP to RTS inside the fetch.
	cmBudget = 500 * time.Microsecond
	// cmBackOff keeps a channel that only fails from spinning the reactor.
	cmBackOff = 100 * time.Millisecond
)

// CMHandler takes an id's events, on the reactor.
type CMHandler interface{ CMEvent(e cmevents.Event) }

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

// Channel returns the channel on which the loop makes its ids.
func (r *Reactor) Channel() *cmevents.Channel { return r.cm.first }

// NewID makes an id on the loop's channel.
func (r *Reactor) NewID(space cmevents.PortSpace) (*cmevents.ID, error) {
	if r.Closing() {
		return nil, ErrClosed
	}
	return r.cm.first.NewID(space)
}

// NewChannel adds a CM channel, which the reactor reads and in the end closes.
func (r *Reactor) NewChannel() (*cmevents.Channel, error) {
	channel, err := cmevents.NewChannel(r.Provider)
	if err != nil {
		return nil, err
	}
	channel.OnAcceptFailure(r.acceptFailed)
	r.cm.mu.Lock()
	defer r.cm.mu.Unlock()
	reader := &channelReader{r: r, channel: channel}
	reader.source = &source{r: r, fd: channel.FD(), ready: reader.read}
	if err := reader.source.add(sys.Readable); err != nil {
		return nil, errors.Join(fmt.Errorf("watch CM channel: %w", err), channel.Close())
	}
	r.cm.channels = append(r.cm.channels, channel)
	return channel, nil
}

func (r *Reactor) acceptFailed(f cmevents.AcceptFailure) {
	r.Counters.DroppedHandshakes.Add(uint64(f.Dropped))
	r.Counters.AcceptFailures.Add(uint64(f.Failed))
	r.Log.Warn("clients could not reach a listener", zap.Stringer("address", f.Listener.LocalAddr()),
		zap.Int("dropped", f.Dropped), zap.Int("failed", f.Failed), zap.Error(f.Err))
}

// Route sends id's events to h. Call it before anything that can raise one.
func (r *Reactor) Route(id *cmevents.ID, h CMHandler) {
	r.cm.mu.Lock()
	defer r.cm.mu.Unlock()
	r.cm.routes[id] = h
}

// Unroute drops id's later events, and refuses its later connect requests.
func (r *Reactor) Unroute(id *cmevents.ID) {
	r.cm.mu.Lock()
	defer r.cm.mu.Unlock()
	delete(r.cm.routes, id)
}

// CloseID stops routing id's events and destroys it. That can wait for the peer, so call it on the Blocking lane.
func (r *Reactor) CloseID(id *cmevents.ID) {
	r.Unroute(id)
	if err := id.Close(); err != nil {
		r.Log.Warn("could not destroy a CM id", zap.Error(err))
	}
}

// Refuse rejects a connect request and destroys its id, off the reactor.
func (r *Reactor) Refuse(id *cmevents.ID, privateData []byte) {
	r.Lanes.Blocking.Go(func() {
		// The peer may have left already; destroying the id refuses it in any case.
		_ = id.Reject(privateData)
		r.CloseID(id)
	})
}

type channelReader struct {
	r       *Reactor
	channel *cmevents.Channel
	source  *source
}

func (cr *channelReader) read(sys.Readiness) {
	for start := time.Now(); ; {
		event, ok, err := cr.channel.Next()
		if err != nil {
			cr.failed(err)
		}
		if !ok {
			return
		}
		cr.r.route(event)
		if time.Since(start) >= cmBudget {
			return
		}
	}
}

func (cr *channelReader) failed(err error) {
	source := cr.source
	if errors.Is(err, net.ErrClosed) {
		source.forget()
		return
	}
	cr.r.Log.Warn("could not fetch a CM event; trying again shortly", zap.Error(err))
	_ = source.Want(sys.OneShot)
	cr.r.After(cmBackOff, func() { _ = source.Want(sys.Readable) })
}

func (r *Reactor) route(e cmevents.Event) {
	r.rounds.midExchange = true
	r.Counters.CMEvents.Add(1)
	isRequest, id := e.Type == cmevents.EventConnectRequest, e.ID
	if isRequest {
		id = e.Listener
	}
	r.cm.mu.Lock()
	h := r.cm.routes[id]
	r.cm.mu.Unlock()
	if h != nil {
		h.CMEvent(e)
	} else if isRequest {
		r.Refuse(e.ID, nil)
	}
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
