package promises

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestALoopThatAcceptedDepartedDiallersCloses(t *testing.T) {
	eachProtocol(t, acceptDepartingDiallers)
}

// acceptDepartingDiallers has dials given up before, during and after their acceptance.
func acceptDepartingDiallers(t *testing.T, config qpactor.Config) {
	const diallers = 16
	var stays [diallers]context.Context
	var leave [diallers]context.CancelFunc
	for i := range diallers {
		stays[i], leave[i] = context.WithCancel(testenv.Context(t))
	}
	var accepted, closed atomic.Int32
	server, clients := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	address := rig.Listen(t, server, config, qpactor.Handler{
		OnRequest: func(r *qpactor.Request) {
			i := int(r.PrivateData()[0])
			if _, err := r.Accept(nil); err == nil {
				accepted.Add(1)
			}
			time.AfterFunc(time.Duration(i*testenv.Scale(20, 2000))*time.Microsecond, leave[i])
		},
		OnClose: func(*qpactor.Conn, error) { closed.Add(1) },
	})
	var departed sync.WaitGroup
	for i, ctx := range stays {
		own := config
		own.PrivateData = []byte{byte(i)}
		departed.Go(func() {
			if c, err := qpactor.Dial(ctx, clients, address, own, qpactor.Handler{}); err == nil {
				c.Abort(nil)
			}
		})
	}
	departed.Wait()
	// It reports those that it had to abort, since on InfiniBand and RoCE a departure may go unheard.
	_ = server.Close()
	testenv.Receive(t, server.Done(), "the end of the loop")
	assert.Positive(t, accepted.Load())
	assert.Equal(t, accepted.Load(), closed.Load())
}
