package pair

import (
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// carriers knows what carries each of the client's busy rdmaloop connections. It lets a turn fail
// rather than give a figure for TCP under the name of shared memory, or the reverse.
var carriers carrierWatch

type carrierWatch struct {
	mu    sync.Mutex
	conns []func() verbs.Carrier
}

// watch adds a connection.
func (w *carrierWatch) watch(carrier func() verbs.Carrier) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.conns = append(w.conns, carrier)
}

// other returns the carrier of a connection that does not use want, or want if all do.
func (w *carrierWatch) other(want verbs.Carrier) verbs.Carrier {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, carrier := range w.conns {
		if got := carrier(); got != want {
			return got
		}
	}
	return want
}

// await waits while a connection may yet move, and then checks them all.
func (w *carrierWatch) await(want verbs.Carrier) error {
	settled := func() bool { return w.other(want) != verbs.CarrierTCPUntilBusy }
	if err := child.Await("the move to shared memory", settled); err != nil {
		return err
	}
	return w.check(want)
}

func (w *carrierWatch) check(want verbs.Carrier) error {
	if got := w.other(want); got != want {
		return fmt.Errorf("the row is for %v, but a connection uses %v", want, got)
	}
	return nil
}
