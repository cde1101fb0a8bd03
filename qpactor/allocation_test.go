//go:build !race

package qpactor_test

import (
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
