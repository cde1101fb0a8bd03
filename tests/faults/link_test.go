package faults

import (
	"context"
	"errors"
	"net"
	"net/rpc"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The second guest's addresses.
const (
	farControl = "192.0.2.2:7470"
	farManaged = "192.0.2.2:7471"
	farRaw     = "192.0.2.2:7472"
	// farShortTimeout is for the tests that wait for a PeerTimeout. The others need the default one,
	// because Soft-RoCE can stand still for several seconds while its packets are reordered.
	farShortTimeout = "192.0.2.2:7473"
)

// netem sets the faults of what this guest sends. With none it mends the link.
//
// After the first call this changes the qdisc in place. While one is being added or deleted the link
// refuses packets, and Soft-RoCE fails a QP for that, the connection manager's own too.
func netem(faults string) error {
	return run(append([]string{"tc", "qdisc", "replace", "dev", "eth0", "root", "netem"}, strings.Fields(faults)...)...)
}

// FarSide is what the first guest can ask of the second.
type FarSide struct{ loop *loop.Loop }

func (*FarSide) Netem(faults string, _ *struct{}) error { return netem(faults) }

func (f *FarSide) Stats(_ struct{}, stats *loop.Stats) error {
	*stats = f.loop.Stats()
	return nil
}

// farSideMain serves in the second guest, until the first hangs up.
func farSideMain() {
	l, err := loop.New(loop.Config{})
	must(err)
	var s server
	for address, config := range map[string]qpactor.Config{
		farManaged:      {},
		farRaw:          {Raw: true},
		farShortTimeout: {PeerTimeout: peerTimeout()},
	} {
		_, err := qpactor.Listen(l, address, config, s.handler())
		must(err)
	}
	must(rpc.Register(&FarSide{l}))
	listener, err := net.Listen("tcp", farControl)
	must(err)
	control, err := listener.Accept()
	must(err)
	rpc.ServeConn(control)
	must(errors.Join(l.Close(), s.close()))
}

func TestBetweenTwoGuests(t *testing.T) {
	if !testenv.InGuest() || os.Getenv("RDMALOOP_TEST_TWO_GUESTS") == "" {
		t.Skip("run tests/interop/link-faults.sh")
	}
	var far *rpc.Client
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		var err error
		far, err = rpc.Dial("tcp", farControl)
		assert.NoError(t, err)
	}, testenv.Timeout(), 100*time.Millisecond)
	defer far.Close()

	// When Soft-RoCE repeats a READ of several packets, it can fail the QP.
	const readSize = 5000
	repeatedReadSize := readSize
	if guestLink(t).driver == "rxe" {
		repeatedReadSize = 1000
	}
	for _, fault := range []struct {
		name, netem string
		readSize    int
	}{
		{"loss", "loss 2%", repeatedReadSize},
		{"delay", "delay 20ms", readSize},
		{"reordering", "delay 5ms reorder 10%", repeatedReadSize},
	} {
		t.Run("NothingIsLostOrReorderedUnder/"+fault.name, func(t *testing.T) {
			require.NoError(t, errors.Join(netem(fault.netem), far.Call("FarSide.Netem", fault.netem, nil)))
			defer func() { assert.NoError(t, errors.Join(netem(""), far.Call("FarSide.Netem", "", nil))) }()
			requireTrafficIsIntact(t, far, fault.readSize)
		})
	}
	t.Run("LostDisconnectIsRepeated", func(t *testing.T) { requireLostDisconnectIsRepeated(t, far) })
	t.Run("PeerIsFoundDeadUnder/total_loss", func(t *testing.T) {
		// The far side's answer comes only once the link is mended.
		var farCut *rpc.Call
		requireCutLinkIsFoundDead(t, far, func() error {
			farCut = far.Go("FarSide.Netem", "loss 100%", nil, nil)
			return netem("loss 100%")
		}, func() error {
			return errors.Join(netem(""), far.Call("FarSide.Netem", "", nil), (<-farCut.Done).Error)
		})
	})
	t.Run("PeerIsFoundDeadUnder/link_down", func(t *testing.T) {
		link := guestLink(t)
		requireCutLinkIsFoundDead(t, far,
			func() error {
				// A packet that the interface still holds when it goes down keeps its QP, and Soft-RoCE
				// then takes 50 s to destroy that. So the interface gets no more packets beforehand.
				return errors.Join(netem("loss 100%"), run("ip", "link", "set", "eth0", "down"))
			},
			func() error {
				err := errors.Join(run("ip", "link", "set", "eth0", "up"), netem(""))
				if link.driver == "rxe" {
					// Soft-RoCE fails each QP that sends while its link is down, the connection manager's own too.
					link.remove(t)()
				}
				return err
			})
	})
}

// farEndings waits until the far side has no connection, and returns how all of them have ended.
func farEndings(t *testing.T, far *rpc.Client) loop.CloseCounts {
	t.Helper()
	var stats loop.Stats
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		stats = loop.Stats{}
		require.NoError(t, far.Call("FarSide.Stats", struct{}{}, &stats))
		assert.Zero(t, stats.Conns)
	}, testenv.Timeout(), 50*time.Millisecond)
	return stats.Closed
}

func requireTrafficIsIntact(t *testing.T, far *rpc.Client, readSize int) {
	l, ctx, want := rig.NewTidyLoop(t, loop.Config{}), testenv.Context(t), farEndings(t, far)
	results := map[*client]<-chan error{}
	for address, config := range map[string]qpactor.Config{farManaged: {}, farRaw: {Raw: true}} {
		// Soft-RoCE spends a retry on each packet out of order, and with 7 never runs out.
		config.RetryCount = 7
		c := dial(t, l, address, config)
		results[c] = inBackground(func() error { return mixMessagesAndReads(ctx, c, readSize) })
	}
	for c, result := range results {
		require.NoError(t, <-result, protocolName(c.raw))
		c.requireClosesCleanly(t)
	}
	want.Clean += 2
	assert.Equal(t, want, farEndings(t, far))
}

// mixMessagesAndReads sends more messages than any queue is deep, with READs among those in flight.
func mixMessagesAndReads(ctx context.Context, c *client, readSize int) error {
	for i := range 48 {
		err := c.send(ctx, c.nextSize())
		if err == nil && i%window == window-1 {
			err = c.checkRead(ctx, i, readSize)
		}
		if err != nil {
			return err
		}
	}
	return c.settle(ctx)
}

// requireLostDisconnectIsRepeated uses raw connections, because their peer has no other way to
// learn of the end.
func requireLostDisconnectIsRepeated(t *testing.T, far *rpc.Client) {
	l, exiting := rig.NewTidyLoop(t, loop.Config{}), rig.NewTidyLoop(t, loop.Config{})
	closed := dial(t, l, farRaw, qpactor.Config{Raw: true})
	aborted := dial(t, l, farRaw, qpactor.Config{Raw: true})
	shutDown := dial(t, exiting, farRaw, qpactor.Config{Raw: true})

	require.NoError(t, netem("loss 100%"))
	closeBegan := time.Now()
	assert.NoError(t, closed.Close())
	exiting.BeginShutdown(testenv.Context(t))
	aborted.Abort(nil)
	assert.ErrorIs(t, aborted.ending(t), qpactor.ErrAborted)
	require.NoError(t, netem(""))

	require.NoError(t, closed.ending(t))
	if guestLink(t).driver == "rxe" {
		// A program may exit after OnClose, so that must not come before the CM's first repeat.
		assert.Greater(t, closed.closedAt.Sub(closeBegan), 4*time.Second)
	}
	require.NoError(t, shutDown.ending(t))
	require.NoError(t, exiting.Shutdown(testenv.Context(t)))
	farEndings(t, far)
}

func requireCutLinkIsFoundDead(t *testing.T, far *rpc.Client, cut, mend func() error) {
	l, before := rig.NewTidyLoop(t, loop.Config{}), farEndings(t, far)
	func() {
		isCut := false
		defer func() {
			if isCut {
				require.NoError(t, mend())
			}
		}()
		requireFoundDead(t, l, farShortTimeout, func() {
			isCut = true
			require.NoError(t, cut())
		})
	}()
	fresh := dial(t, l, farManaged, qpactor.Config{})
	fresh.requireWorks(t)
	fresh.requireClosesCleanly(t)

	// The far side either timed out too, or heard of the end once the link was back.
	after := farEndings(t, far)
	assert.EqualValues(t, 2, after.PeerDead+after.Reset-before.PeerDead-before.Reset, "%+v", after)
	assert.Equal(t, before.Clean+1, after.Clean)
}
