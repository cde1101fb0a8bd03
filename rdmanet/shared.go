package rdmanet

import (
	"context"
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
)

// shared is the loop of those who bring none. Each listener, dial and connection is one user.
var shared struct {
	sync.Mutex
	loop  *loop.Loop
	users int
}

// useLoop returns own, or the shared loop if that is nil, and a func to call once when done with it.
func useLoop(own *loop.Loop) (l *loop.Loop, release func(), err error) {
	if own != nil {
		return own, func() {}, nil
	}
	shared.Lock()
	defer shared.Unlock()
	if shared.loop == nil {
		if shared.loop, err = loop.New(loop.Config{}); err != nil {
			return nil, nil, err
		}
	}
	shared.users++
	return shared.loop, releaseShared, nil
}

// releaseShared does not wait, since the last user may be a callback of the loop.
func releaseShared() {
	shared.Lock()
	defer shared.Unlock()
	shared.users--
	if shared.users == 0 {
		shared.loop.BeginShutdown(context.Background())
		shared.loop = nil
	}
}
