//go:build linux

package onehost

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// stop returns once all the peer's threads have stopped.
func (s *session) stop() {
	s.signal(unix.SIGSTOP)
	var info unix.Siginfo
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, s.peer.Process.Pid, &info, unix.WSTOPPED, nil)
	}
	require.NoError(s.t, err)
}

func (s *session) kill() {
	s.signal(unix.SIGKILL)
	s.peer.Wait()
}

// fill sends until nothing more is taken.
func (s *session) fill() {
	for {
		ctx, cancel := context.WithTimeout(s.t.Context(), 50*time.Millisecond)
		err := s.SendContext(ctx, make([]byte, burstMessageSize))
		cancel()
		if err != nil {
			require.ErrorIs(s.t, err, context.DeadlineExceeded)
			return
		}
	}
}

// holdBurst has the peer send a burst that this side does not take yet.
func (s *session) holdBurst() {
	s.Pause()
	s.tell(burstAndStay)
	s.peer.WaitFor("flushed")
}

func (s *session) requireBurst() {
	s.Resume()
	for i := range burstLength {
		require.Equal(s.t, burstMessage(i), testenv.Receive(s.t, s.Messages, "message %d", i))
	}
}

// eachCarrier runs test on a connection that is on TCP, and on one that is on rings.
func eachCarrier(t *testing.T, config qpactor.Config, test func(t *testing.T, s *session)) {
	for policy, carrier := range map[string]verbs.Carrier{
		"0":      verbs.CarrierTCPOff,
		"always": verbs.CarrierSharedMemory,
	} {
		t.Run("shm "+policy, func(t *testing.T) {
			t.Parallel()
			s := setup{policy: policy, config: config}.connect(t)
			s.keepBusyUntil(carrier)
			test(t, s)
		})
	}
}

func TestAPeersEndLooksTheSameOnRingsAsOnTCP(t *testing.T) {
	t.Parallel()
	reset := qpactor.ErrReset
	for name, c := range map[string]struct {
		// managed and raw are the causes for OnClose. A raw connection tells a crash from a close only
		// if bytes were lost.
		managed, raw error
		provoke      func(s *session)
	}{
		"killed": {reset, nil, (*session).kill},
		"killed with bytes unread": {reset, reset, func(s *session) {
			s.stop()
			s.tell("unread")
			require.NoError(s.t, s.Flush(testenv.Context(s.t)))
			s.kill()
		}},
		"killed while this side is blocked": {reset, reset, func(s *session) {
			s.stop()
			s.fill()
			s.kill()
		}},
		"killed while this side holds messages": {reset, nil, func(s *session) {
			s.holdBurst()
			s.kill()
			s.requireBurst()
		}},
		"killed while this side holds messages and is blocked": {reset, reset, func(s *session) {
			s.holdBurst()
			s.stop()
			s.fill()
			s.kill()
			s.requireBurst()
		}},
		"stopped for a while, and then closed": {nil, nil, func(s *session) {
			s.stop()
			s.fill()
			s.signal(unix.SIGCONT)
			require.NoError(s.t, s.SendContext(testenv.Context(s.t), []byte(burstAndClose)))
			s.requireBurst()
		}},
		"closed behind its last message": {nil, nil, func(s *session) {
			s.tell(burstAndClose)
			s.requireBurst()
		}},
		"exited behind its last message": {reset, nil, func(s *session) {
			s.Pause()
			s.tell(burstAndExit)
			require.Zero(s.t, s.peer.Wait())
			s.requireBurst()
		}},
		"aborted while this side is blocked": {reset, reset, func(s *session) {
			s.tell(pauseAndAwaitSignal)
			s.peer.WaitFor("paused")
			s.fill()
			s.signal(unix.SIGUSR1)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachProtocol(t, func(t *testing.T, config qpactor.Config) {
				want := c.managed
				if config.Raw {
					want = c.raw
				}
				eachCarrier(t, config, func(t *testing.T, s *session) {
					c.provoke(s)
					assert.ErrorIs(t, testenv.Receive(t, s.Closed, "OnClose"), want)
				})
			})
		})
	}
}

// Any byte that reached the exited peer's kernel would make it reset the connection.
func TestWhatAnExitedSenderLeftInItsKernelStillArrives(t *testing.T) {
	t.Parallel()
	s := setup{peerDials: true, config: qpactor.Config{Raw: true}}.connect(t)
	s.Pause()
	s.tell(floodAndExit)
	sent, err := strconv.Atoi(s.peer.WaitFor("sent"))
	require.NoError(t, err)
	require.Zero(t, s.peer.Wait())

	s.Resume()
	for i := range sent {
		require.Equal(t, burstMessage(i), testenv.Receive(t, s.Messages, "message %d of %d", i, sent))
	}
}

func TestAStoppedPeerIsFoundDeadOnRingsAsOnTCP(t *testing.T) {
	t.Parallel()
	eachCarrier(t, qpactor.Config{PeerTimeout: 2 * time.Second}, func(t *testing.T, s *session) {
		s.stop()
		assert.ErrorIs(t, testenv.Receive(t, s.Closed, "OnClose"), qpactor.ErrPeerDead)
	})
}
