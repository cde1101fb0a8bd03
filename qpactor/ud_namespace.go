package qpactor

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/netns"
)

// sharedNamespace is the network namespace of the thread that asked for some endpoints.
// It stays open for as long as that call, its listener or any of its endpoints lasts.
type sharedNamespace struct {
	*netns.Namespace
	users atomic.Int32
}

// callersNamespace has one user, the caller.
func callersNamespace() (*sharedNamespace, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, err
	}
	shared := &sharedNamespace{Namespace: namespace}
	shared.hold()
	return shared, nil
}

func (n *sharedNamespace) hold() { n.users.Add(1) }

func (n *sharedNamespace) release() {
	if n.users.Add(-1) == 0 {
		n.Close()
	}
}

// holdUntil keeps the namespace open until done is closed.
func (n *sharedNamespace) holdUntil(done <-chan struct{}) {
	if n.Namespace == nil {
		return
	}
	n.hold()
	go func() {
		<-done
		n.release()
	}()
}
