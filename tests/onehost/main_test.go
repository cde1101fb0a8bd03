//go:build linux

package onehost

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) {
	if testenv.InGuest() {
		fmt.Println("only the embedded provider shares memory")
		return
	}
	// The parallel tests mostly wait for timeouts, so more can overlap than there are cores.
	check(flag.Set("test.parallel", "4"))
	testenv.Main(m, testenv.Role{Name: "peer", Main: peerMain})
}

// setup says how to start a peer, and how to connect to it.
type setup struct {
	peerDials bool
	// policy is the peer's RDMALOOP_SOFT_SHM. This process keeps the default.
	policy  string
	wrapper []string
	args    []string
	config  qpactor.Config
	relayed bool
}

// session is a connection to a peer in a child process.
type session struct {
	*qpactor.Conn
	*rig.Recorder
	t    *testing.T
	peer *testenv.Child
}

func (s setup) startPeer(t *testing.T, args ...string) *testenv.Child {
	wrapper := append([]string{"env", rc.RingsVariable + "=" + s.policy}, s.wrapper...)
	args = append(args, fmt.Sprint("-raw=", s.config.Raw))
	return testenv.StartUnder(t, wrapper, "peer", append(args, s.args...)...)
}

func (s setup) connect(t *testing.T) *session {
	made := &session{t: t, Recorder: rig.NewRecorder()}
	route := func(address string) string {
		if s.relayed {
			return testenv.NewRelay(t, address).Addr
		}
		return address
	}
	l := rig.NewLoop(t, loop.Config{})
	handler := made.Handler()
	if s.peerDials {
		opened := make(chan *qpactor.Conn, 1)
		handler.OnOpen = func(c *qpactor.Conn) { opened <- c }
		made.peer = s.startPeer(t, "-dial", route(rig.Listen(t, l, s.config, handler)))
		made.Conn = testenv.Receive(t, opened, "the peer's connection")
	} else {
		made.peer = s.startPeer(t)
		made.Conn = rig.Dial(t, l, route(made.peer.WaitFor("listening")), s.config, handler)
	}
	made.peer.WaitFor("open")
	return made
}

// eachRole runs test with a peer that listens, and with one that dials.
func eachRole(t *testing.T, s setup, test func(t *testing.T, s setup)) {
	for name, peerDials := range map[string]bool{"the peer listens": false, "the peer dials": true} {
		s.peerDials = peerDials
		t.Run(name, func(t *testing.T) { test(t, s) })
	}
}

func (s *session) tell(command string) { require.NoError(s.t, s.Send([]byte(command))) }

func (s *session) signal(signal os.Signal) { require.NoError(s.t, s.peer.Process.Signal(signal)) }

// carriers makes one round trip, and returns what each end says.
func (s *session) carriers() (own, peers verbs.Carrier) {
	s.tell(askCarrier)
	answer := testenv.Receive(s.t, s.Messages, "the peer's carrier")
	return s.Stats().Carrier, verbs.Carrier(answer[0])
}

// keepBusyUntil makes round trips until both ends have that carrier, and then enough more for a
// wrong one to give way.
func (s *session) keepBusyUntil(want verbs.Carrier) {
	s.t.Helper()
	deadline := time.Now().Add(testenv.Timeout())
	for streak := 0; streak < 200; streak++ {
		own, peers := s.carriers()
		if own != want || peers != want {
			require.True(s.t, time.Now().Before(deadline), "this end has %q, and the peer %q", own, peers)
			streak = 0
		}
	}
}

// peersRings counts the rings that the peer has mapped.
func (s *session) peersRings() int { return softtest.MappedRings(s.t, s.peer.Process.Pid) }
