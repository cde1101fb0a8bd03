package qpactor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// A pack frees no credit until its last message, and a handler may take longer than any timeout to get there.
func TestAHandlerThatWorksThroughAPackIsMakingProgress(t *testing.T) {
	const count, firstSlow, slow = 1000, 100, 30
	limit := time.Duration(testenv.Scale(400, 1500)) * time.Millisecond
	for name, test := range map[string]struct {
		sender, receiver qpactor.Config
		closesAtOnce     bool
	}{
		"the sender's CloseTimeout":  {sender: qpactor.Config{CloseTimeout: limit}, closesAtOnce: true},
		"the sender's StallTimeout":  {sender: qpactor.Config{StallTimeout: limit, HighWater: 8 << 10}},
		"the sender's IdleTimeout":   {sender: qpactor.Config{IdleTimeout: limit}},
		"the receiver's IdleTimeout": {receiver: qpactor.Config{IdleTimeout: limit}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l, sent, got := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), rig.NewRecorder()
			sender, receiver := sent.Handler(), got.Handler()
			sender.OnMessage = func(c *qpactor.Conn, _ qpactor.Message) {
				for i := range count {
					assert.NoError(t, c.Send(numbered(i)))
				}
				if test.closesAtOnce {
					assert.NoError(t, c.Close())
				}
			}
			handled := 0
			receiver.OnMessage = func(c *qpactor.Conn, _ qpactor.Message) {
				handled++
				if handled >= firstSlow && handled < firstSlow+slow {
					time.Sleep(limit / 15)
				}
				if handled == count {
					assert.NoError(t, c.Close())
				}
			}
			test.receiver.RecvDepth = 2
			c := rig.Dial(t, l, rig.Listen(t, l, test.sender, sender), test.receiver, receiver)
			require.NoError(t, c.Send(nil))
			assert.NoError(t, testenv.Receive(t, sent.Closed))
			assert.NoError(t, testenv.Receive(t, got.Closed))
			assert.Equal(t, count, handled)
		})
	}
}
