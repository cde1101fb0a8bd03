package busy

import (
	"fmt"
	"log"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "server", Main: serverMain}) }

// placement is where the server runs.
type placement string

const (
	sameLoop    placement = "same-loop"
	otherLoop   placement = "other-loop"
	idleProcess placement = "idle-process"
	busyProcess placement = "busy-process"
)

var loopConfigs = map[string]loop.Config{"pool": {}, "inline": {Inline: true}, "polling": {Polling: loop.PollBusy}}

// setup names an entry of echoers and one of loopConfigs.
type setup struct {
	where        placement
	echoer, loop string
}

func (s setup) String() string { return fmt.Sprintf("%s/%s/%s", s.where, s.echoer, s.loop) }

// serverMain is an echo server in a process of its own. Its arguments are the fields of a setup.
func serverMain() {
	s := setup{placement(os.Args[1]), os.Args[2], os.Args[3]}
	l, err := loop.New(loopConfigs[s.loop])
	if err != nil {
		log.Fatal(err)
	}
	address, _, err := echoers[s.echoer].listen(l)
	if err != nil {
		log.Fatal(err)
	}
	if s.where == busyProcess {
		testenv.StartLoad()
	}
	fmt.Println("listening on", address)
	select {}
}

// serve starts the server of a client that is on l, and returns its address.
func (s setup) serve(t testing.TB, l *loop.Loop) string {
	switch s.where {
	case idleProcess, busyProcess:
		return testenv.Start(t, "server", string(s.where), s.echoer, s.loop).WaitFor("listening on")
	case otherLoop:
		l = rig.NewLoop(t, loopConfigs[s.loop])
	case sameLoop:
	}
	address, server, err := echoers[s.echoer].listen(l)
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	return address
}

// connect returns a func that makes one echo. The connection has had some already, so its buffers have grown.
func (s setup) connect(t testing.TB) (echo func()) {
	l := rig.NewLoop(t, loopConfigs[s.loop])
	exchange, client, err := echoers[s.echoer].dial(l, s.serve(t, l))
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	message := testenv.Pattern(1, echoSize)
	echo = func() { require.NoError(t, exchange(message)) }
	for range testenv.Scale(3, 1) {
		echo()
	}
	return echo
}

// Over TCP an echo takes a round for each direction. Waiting a round for each window would take six or more.
func TestLargeEchoTakesNoMoreRoundsThanTCP(t *testing.T) {
	const mostRounds, tries = 2, 20
	for _, s := range testenv.Forms([]setup{
		{otherLoop, "Send", "pool"}, {otherLoop, "Send", "inline"}, {otherLoop, "Send", "polling"},
		{otherLoop, "rdmanet", "pool"}, {otherLoop, "rdmanet", "inline"},
		{otherLoop, "rpc", "pool"}, {otherLoop, "rpc", "inline"},
		{idleProcess, "Send", "pool"},
	}...) {
		t.Run(s.String(), func(t *testing.T) {
			echo := s.connect(t)
			load := testenv.StartLoad()
			defer load.Stop()
			if raceDetector || testenv.InGuest() {
				// The copying alone takes many time slices here, so only the echo's bytes are checked.
				echo()
				return
			}
			// Any one echo may be preempted, the more likely the busier the machine is.
			var rounds []float64
			for len(rounds) == 0 || slices.Min(rounds) > mostRounds {
				require.Less(t, len(rounds), tries, "the echoes took these rounds: %v", rounds)
				before := load.Rounds()
				echo()
				rounds = append(rounds, load.Rounds()-before)
			}
		})
	}
}

func BenchmarkEcho(b *testing.B) {
	for _, where := range []placement{sameLoop, otherLoop, idleProcess, busyProcess} {
		setups := []setup{{where, "tcp", "pool"}}
		for _, name := range []string{"Send", "rdmanet", "rpc"} {
			setups = append(setups, setup{where, name, "pool"}, setup{where, name, "inline"})
		}
		for _, s := range setups {
			b.Run(s.String(), func(b *testing.B) {
				echo := s.connect(b)
				load := testenv.StartLoad()
				defer load.Stop()
				for b.Loop() {
					echo()
				}
				b.ReportMetric(load.Rounds()/float64(b.N), "rounds/op")
			})
		}
	}
}
