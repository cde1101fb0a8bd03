package rdmanet

import (
	"context"
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
)

// shared holds the loop for callers that bring none of their own. Each listener, dial and
// connection counts as one user, and the loop exists only while it has users.
var shared struct {
	mu    sync.Mutex
	loop  *loop.Loop
	users int
}

// useLoop returns userLoop, or the shared loop if that is nil. The caller must call release once,
// when it no longer needs the loop.
func useLoop(userLoop *loop.Loop) (_ *loop.Loop, release func(), _ error) {
	if userLoop != nil {
		return userLoop, func() {}, nil
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if shared.loop == nil {
		l, err := loop.New(loop.Config{})
		if err != nil {
			return nil, nil, err
		}
		shared.loop = l
	}
	shared.users++
	return shared.loop, releaseShared, nil
}

// releaseShared shuts the shared loop down after its last user. It does not wait for the shutdown,
// because it may be running in one of that loop's callbacks.
func releaseShared() {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	shared.users--
	if shared.users == 0 {
		shared.loop.BeginShutdown(context.Background())
		shared.loop = nil
	}
}
