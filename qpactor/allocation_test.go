//go:build !race

package qpactor_test

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// roundTripper returns a func that sends size bytes to an echo server and waits for them.
func roundTripper(t testing.TB, l *loop.Loop, config qpactor.Config, size int) func() {
	replied, data := make(chan struct{}, 1), make([]byte, size)
	c, _ := rig.Connect(t, l, config, qpactor.Handler{
		OnMessage: func(*qpactor.Conn, qpactor.Message) { replied <- struct{}{} },
		OnClose:   func(*qpactor.Conn, error) { close(replied) },
	}, qpactor.Handler{OnMessage: rig.Echo})
	return func() {
		if err := c.Send(data); err != nil {
			t.Fatal(err)
		}
		<-replied
	}
}

func TestAMessageInSteadyStateAllocatesNothing(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		for _, size := range []int{64, 4096} {
			roundTrip := roundTripper(t, l, config, size)
			assert.Zero(t, testing.AllocsPerRun(testenv.Scale(1000, 300), roundTrip), "%d bytes", size)
		}
	})
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, inline := range []bool{false, true} {
		for _, raw := range []bool{false, true} {
			b.Run(fmt.Sprintf("inline=%t/raw=%t", inline, raw), func(b *testing.B) {
				roundTrip := roundTripper(b, rig.NewLoop(b, loop.Config{Inline: inline}), qpactor.Config{Raw: raw}, 64)
				b.ReportAllocs()
				for b.Loop() {
					roundTrip()
				}
			})
		}
	}
}

func TestLargeTransfersInSteadyStateAllocateNothing(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("under emulation a transfer lasts longer than a sweep, whose timer allocates")
	}
	const size = 2 << 20
	l := rig.NewLoop(t, loop.Config{})
	c, server := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	far, near := rig.Expose(t, server.Memory(), size, qpactor.AllowRead|qpactor.AllowWrite), rig.Expose(t, c.Memory(), size, qpactor.AllowWrite)
	ctx, local, results := testenv.Context(t), near.Buffer(0, size), make(chan error, 1)
	done := func(err error) { results <- err }
	for name, transfer := range map[string]func(){
		"an echo":  roundTripper(t, l, qpactor.Config{}, size),
		"Read":     func() { assert.NoError(t, c.Read(ctx, local, far.Remote(), 0)) },
		"Write":    func() { assert.NoError(t, c.Write(ctx, far.Remote(), 0, local)) },
		"ReadFunc": func() { assert.NoError(t, cmp.Or(c.ReadFunc(local, far.Remote(), 0, done), <-results)) },
	} {
		// Pools take a few rounds to settle, and timers allocate with time. One object for each transfer would show in every round.
		testenv.Eventually(t, func() bool { return testing.AllocsPerRun(5, transfer) == 0 }, name)
	}
}
