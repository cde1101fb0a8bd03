// Package loop provides the event loop on which connections and endpoints run.
//
// A loop polls the completion queues of its devices. When they are idle, it waits on one epoll set
// for completions, for events from the connection manager and the devices, and for descriptors of
// your own. It fetches, acknowledges and routes those events, and owns the workers, which are the
// goroutines that run callbacks.
//
// A program makes one [Loop] with [New], or a [Group] to use several cores, and hands it to
// packages qpactor, rpc, mcast and rdmanet. The zero [Config] works. Any goroutine may call any
// method.
package loop

import (
	"fmt"
	"sync"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// reactorHandle lets the module's other packages reach a loop's reactor through handle.Get, which
// users cannot call. The reactor is the engine behind a Loop: it polls, and schedules the
// callbacks.
type reactorHandle = handle.Of[*reactor.Reactor]

// Loop is one event loop, with its workers, and with the queues and buffers that its connections
// share on each device.
type Loop struct {
	reactorHandle
	// reactor is the same pointer as the handle holds. This package uses the field, and other
	// packages use the handle.
	reactor *reactor.Reactor
	// tasks runs the funcs of Do and AfterFunc.
	tasks *taskActor
}

// fallbackWarning keeps a process from logging more than once that it has fallen back on the
// embedded provider.
var fallbackWarning sync.Once

// New starts a loop. End it with [Loop.Shutdown] or [Loop.Close].
func New(config Config) (*Loop, error) {
	options, err := config.options()
	if err != nil {
		return nil, fmt.Errorf("start loop: %w", err)
	}
	r, err := reactor.New(options)
	if err != nil {
		return nil, fmt.Errorf("start loop: %w", err)
	}
	if options.Provider.Fallback() && config.Logger != nil {
		fallbackWarning.Do(func() {
			r.Log.Warn("using the embedded provider, which runs over TCP and UDP; "+
				"choose it in Config or RDMALOOP_PROVIDER to silence this",
				zap.String("reason", options.Provider.Reason()))
		})
	}
	return &Loop{reactorHandle: handle.To(r), reactor: r, tasks: newTaskActor(r)}, nil
}

// Provider returns the RDMA stack that the loop runs on, which can say why it was chosen.
func (l *Loop) Provider() *verbs.Provider { return l.reactor.Provider }

// NewChannel adds another CM channel to the loop's epoll set. A connection whose id is migrated to
// that channel carries on as before. The loop owns the channel: it reads it, and closes it in the
// end.
func (l *Loop) NewChannel() (*cmevents.Channel, error) { return l.reactor.NewChannel() }

// Inline reports whether the loop was made with Config.Inline. Any goroutine may call it.
func (l *Loop) Inline() bool { return l.reactor.IsInline() }

// MayWait prepares for a wait that only a callback of the loop can end. Call it just before
// blocking. What it does depends on where it is called:
//
//   - In a callback of a loop with Config.Inline, it returns an error, and you must not wait. A
//     wait for the callback's own loop would never end. A wait for another loop is refused too,
//     because two Inline loops that waited for each other would deadlock.
//   - In any other callback, it posts the callback's sends. If the callback is running on the
//     goroutine that polls, another goroutine takes over the polling, so that other connections are
//     not delayed. The callback keeps its worker, and its connection's next callback still waits
//     for it to return.
//   - Outside a callback, it does nothing.
func (l *Loop) MayWait() error { return l.reactor.MayWait() }

// SendNow makes a callback's sends leave at once, as far as their peers have room. It is for a
// callback that has sent, and has more work to do. Under load, those sends would otherwise wait to
// leave together with the sends of the callbacks around it.
//
// Outside a callback SendNow does nothing, because sends from there leave by themselves.
func (l *Loop) SendNow() { l.reactor.SendNow() }
