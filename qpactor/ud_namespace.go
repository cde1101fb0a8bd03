package qpactor

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/netns"
)

// sharedNamespace is the network namespace of the thread that called OpenEndpoint, DialEndpoint or
// ListenEndpoints. That call, its listener and each of its endpoints have a hold on the namespace,
// and the last release closes it. Namespace is nil if the thread is in the same namespace as
// ordinary goroutines.
type sharedNamespace struct {
	*netns.Namespace
	holds atomic.Int32
}

// callersNamespace returns the calling thread's namespace, with a hold for the caller to release.
func callersNamespace() (*sharedNamespace, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, err
	}
	shared := &sharedNamespace{Namespace: namespace}
	shared.hold()
	return shared, nil
}

func (n *sharedNamespace) hold() { n.holds.Add(1) }

func (n *sharedNamespace) release() {
	if n.holds.Add(-1) == 0 {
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
