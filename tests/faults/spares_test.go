package faults

import (
	"bytes"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestADeviceIsDeletedWhileItHasQPsThatWereMadeAhead(t *testing.T) {
	link := guestLink(t)
	core, logs := observer.New(zap.WarnLevel)
	there, here := rig.NewTidyLoop(t, loop.Config{Logger: zap.New(core)}), rig.NewTidyLoop(t, loop.Config{})
	ln := listen(t, there, ":0", qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo})
	echoOnNewConnections := func() {
		for range 3 {
			client := rig.NewRecorder()
			c := rig.Dial(t, here, at(testenv.Host(), ln), qpactor.Config{}, client.Handler())
			require.NoError(t, c.Send([]byte("hello")))
			require.Equal(t, "hello", string(testenv.Receive(t, client.Messages, "the echo")))
		}
	}
	// Only a QP that was made ahead has no port yet.
	for try, qps := 0, []byte{}; !bytes.Contains(qps, []byte("/- lqpn")); try++ {
		require.Less(t, try, 10, "no QP was made ahead: %s", qps)
		echoOnNewConnections()
		var err error
		qps, err = exec.Command("rdma", "resource", "show", "qp").Output()
		require.NoError(t, err)
	}
	// That look may have outlasted the spare.
	echoOnNewConnections()

	link.remove(t)
	require.Eventually(t, func() bool { return there.Stats().RegisteredBytes == 0 }, time.Minute, 10*time.Millisecond)
	assert.Zero(t, logs.FilterMessageSnippet("could not").Len(), "%v", logs.All())
}
