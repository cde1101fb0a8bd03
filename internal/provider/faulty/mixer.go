package faulty

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// mixer is a queue of the wrapper's own events, with one descriptor for it and the wrapped source.
type mixer[T any] struct {
	*fdqueue.Queue[T]
	both *sys.Epoll
}

type source interface {
	FD() int
	Close() error
}

// newMixer closes inner if it fails.
func newMixer[T any](inner source) (*mixer[T], error) {
	queue, err := fdqueue.New[T]()
	if err != nil {
		return nil, errors.Join(err, inner.Close())
	}
	both, err := sys.NewEpoll()
	if err != nil {
		return nil, errors.Join(err, queue.Close(), inner.Close())
	}
	m := &mixer[T]{queue, both}
	if err := errors.Join(both.Add(inner.FD(), sys.Readable, 0), both.Add(queue.FD(), sys.Readable, 0)); err != nil {
		m.release()
		return nil, errors.Join(err, inner.Close())
	}
	return m, nil
}

func (m *mixer[T]) FD() int { return m.both.FD() }

func (m *mixer[T]) release() {
	_ = m.both.Close()
	_ = m.Close()
}
