package faulty

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// mergedQueue is a queue of the wrapper's own events. Its descriptor is readable when either that
// queue or the inner source has an event, so the user needs to watch only one.
type mergedQueue[T any] struct {
	*fdqueue.Queue[T]
	// both is an epoll set of the descriptors of the queue and of the inner source.
	both *sys.Epoll
}

type source interface {
	FD() int
	Close() error
}

// newMergedQueue returns an empty queue that also watches inner. If it fails, it closes inner.
func newMergedQueue[T any](inner source) (*mergedQueue[T], error) {
	queue, err := fdqueue.New[T]()
	if err != nil {
		return nil, errors.Join(err, inner.Close())
	}
	both, err := sys.NewEpoll()
	if err != nil {
		return nil, errors.Join(err, queue.Close(), inner.Close())
	}
	m := &mergedQueue[T]{Queue: queue, both: both}
	innerErr := both.Add(inner.FD(), sys.Readable, 0)
	queueErr := both.Add(queue.FD(), sys.Readable, 0)
	if err := errors.Join(innerErr, queueErr); err != nil {
		m.release()
		return nil, errors.Join(err, inner.Close())
	}
	return m, nil
}

func (m *mergedQueue[T]) FD() int { return m.both.FD() }

// release closes the queue's own descriptors, and leaves the inner source open.
func (m *mergedQueue[T]) release() {
	_ = m.both.Close()
	_ = m.Close()
}
