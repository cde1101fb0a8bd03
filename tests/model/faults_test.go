package model

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// unruly does all that a device may do without failing.
var unruly = faulty.Config{Seed: 1, MaxDelay: 300 * time.Microsecond, Garbage: true}

// start makes a world whose promises, descriptors and goroutines are checked when the test ends.
func start(t *testing.T, client, server faulty.Config) *world {
	testenv.CheckLeaks(t)
	w := newWorld(t, loop.Config{}, client, server)
	t.Cleanup(w.conclude)
	return w
}

func eachReceiveQueue(t *testing.T, test func(*testing.T, qpactor.Config)) {
	shared, own := defaultConfig(), defaultConfig()
	own.SharedRecvDepth = -1
	t.Run("shared receive queue", func(t *testing.T) { test(t, shared) })
	t.Run("own receive queues", func(t *testing.T) { test(t, own) })
}

// busy opens connections that go on sending and reading until stop is called.
func busy(t *testing.T, w *world, config qpactor.Config, n int) (stop func()) {
	config.RecvDepth = 4
	var pairs []*pair
	for range n {
		p := w.dial(config, false)
		require.NoError(t, p.err)
		require.True(t, p.client.roundTrip(live))
		require.True(t, p.server.expose())
		pairs = append(pairs, p)
	}
	var stopped atomic.Bool
	var traffic sync.WaitGroup
	round := func() {
		for _, p := range pairs {
			p.client.send(answer, 3000)
			p.client.read(0, 512)
			p.server.send(retain, 9000, pooled)
		}
	}
	round()
	traffic.Go(func() {
		for !stopped.Load() {
			round()
			time.Sleep(briefly)
		}
	})
	stop = func() {
		stopped.Store(true)
		traffic.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestShutdownWhenFlushesNeverCome(t *testing.T) {
	testenv.CheckLeaks(t)
	// Most of each form is spent waiting, so they run side by side.
	var forms sync.WaitGroup
	defer forms.Wait()
	for _, sharedDepth := range []int{0, -1} {
		for _, graceful := range []bool{true, false} {
			forms.Go(func() {
				t.Run(fmt.Sprintf("SharedRecvDepth %d, graceful %t", sharedDepth, graceful), func(t *testing.T) {
					silent, config := faulty.Config{WithholdFlushes: true}, defaultConfig()
					config.SharedRecvDepth = sharedDepth
					w := newWorld(t, loop.Config{}, silent, silent)
					t.Cleanup(w.conclude)
					stop := busy(t, w, config, testenv.Scale(64, 8))
					w.restart(w.server, graceful)
					assert.Equal(t, map[string]int{"CM channel": 1}, w.server.Open(), "only the new loop's channel")
					stop()
					w.awaitEnds()
				})
			})
		}
	}
}

func TestDeviceRemovalUnderTraffic(t *testing.T) {
	eachReceiveQueue(t, func(t *testing.T, config qpactor.Config) {
		w := start(t, unruly, unruly)
		ln, err := qpactor.Listen(w.server.loop, testenv.ListenAddr(), config, qpactor.Handler{})
		require.NoError(t, err)
		stop := busy(t, w, config, 8)

		w.trouble()
		w.server.RemoveDevices()
		w.awaitEnds()
		stop()
		for _, p := range w.pairs {
			assert.ErrorIs(t, p.server.err(), cmevents.ErrDeviceRemoved)
			assert.Error(t, p.client.err())
		}
		// Removing a real device waits for this.
		w.await(returned, func() bool { return maps.Equal(w.server.Open(), map[string]int{"CM channel": 1}) }, "the removed device is still held")
		w.await(live, func() bool { return ln.Err() != nil }, "the listener outlived its device")
		assert.ErrorIs(t, ln.Err(), cmevents.ErrDeviceRemoved)
		assert.Error(t, w.dial(config, false).err)

		w.server.RestoreDevices()
		w.troubled = false
		assert.True(t, w.dial(config, false).client.roundTrip(live))
	})
}

func TestQueueErrorUnderTraffic(t *testing.T) {
	check := func(t *testing.T, config qpactor.Config, fault func(*faulty.Provider), cause string) {
		w := start(t, unruly, unruly)
		stop := busy(t, w, config, 8)
		w.trouble()
		fault(w.server.Provider)
		w.awaitEnds()
		stop()
		for _, p := range w.pairs {
			assert.ErrorContains(t, p.server.err(), cause)
		}
		w.troubled = false
		assert.True(t, w.dial(config, false).client.roundTrip(live))
	}
	t.Run("CQ", func(t *testing.T) {
		eachReceiveQueue(t, func(t *testing.T, config qpactor.Config) {
			check(t, config, (*faulty.Provider).BreakCQs, "completion queue")
		})
	})
	t.Run("SRQ", func(t *testing.T) {
		testenv.Require(t, verbs.CapSRQ|verbs.CapWaitsForReceive)
		check(t, defaultConfig(), (*faulty.Provider).BreakSRQs, "shared receive queue")
	})
}

func TestResolutionErrors(t *testing.T) {
	for call, step := range map[faulty.Call]string{faulty.AddrResult: "resolve address", faulty.RouteResult: "resolve route"} {
		t.Run(step, func(t *testing.T) {
			w := start(t, unruly, unruly)
			bystander := w.dial(defaultConfig(), false)
			w.client.FailNth(call, 1, syscall.ETIMEDOUT)
			w.troubled = true
			err := w.dial(defaultConfig(), false).err
			w.troubled = false
			assert.ErrorIs(t, err, syscall.ETIMEDOUT)
			assert.ErrorContains(t, err, step)
			assert.True(t, bystander.client.roundTrip(isolated))
			assert.True(t, w.dial(defaultConfig(), false).client.roundTrip(live))
		})
	}
}

// A dial's result and its first messages must not depend on whether completions or CM events are seen first.
func TestCompletionsThatOvertakeTheHandshake(t *testing.T) {
	for _, raw := range []bool{false, true} {
		w, config := start(t, faulty.Config{Seed: 1, MaxDelay: 3 * time.Millisecond}, faulty.Config{}), qpactor.Config{Raw: raw}
		refuser, err := qpactor.Listen(w.server.loop, testenv.ListenAddr(), config, qpactor.Handler{OnRequest: func(*qpactor.Request) {}})
		require.NoError(t, err)
		greeter, err := qpactor.Listen(w.server.loop, testenv.ListenAddr(), config, qpactor.Handler{OnOpen: func(c *qpactor.Conn) {
			assert.NoError(t, errors.Join(c.Send([]byte("bye")), c.Close()))
		}})
		require.NoError(t, err)

		for range testenv.Scale(20, 4) {
			_, err := qpactor.Dial(testenv.Context(t), w.client.loop, refuser.Addr().String(), config, qpactor.Handler{})
			require.ErrorIs(t, err, cmevents.ErrRejected)

			var heard string
			ended, end := context.WithCancel(testenv.Context(t))
			_, err = qpactor.Dial(testenv.Context(t), w.client.loop, greeter.Addr().String(), config, qpactor.Handler{
				OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { heard += string(m.Data) },
				OnClose:   func(*qpactor.Conn, error) { end() },
			})
			require.NoError(t, err)
			<-ended.Done()
			require.Equal(t, "bye", heard)
		}
	}
}

// lifeCycle takes a connection from its dial to its close.
func lifeCycle(w *world, config qpactor.Config) {
	p := w.dial(config, true)
	if p.err == nil && p.client.roundTrip(live) {
		p.client.send(keep, 20<<10)
		p.client.read(0, 100)
	}
	w.closeAll()
}

func TestEachCallFailingInTurn(t *testing.T) {
	// Calls that depend on timing, such as polls, are failed only this many times.
	const mostTurns = 3
	turnsFor := func(call faulty.Call, made int, config qpactor.Config) int {
		// A turn takes the guest a second, so it fails only calls that leave the kernel's CM halfway.
		halfway := call == faulty.Accept || call == faulty.Connect || call == faulty.Disconnect || call == faulty.PostRecv
		switch {
		case testenv.InGuest() && halfway && config.SharedRecvDepth == 0:
			return 1
		case testenv.InGuest():
			return 0
		case call == faulty.Close:
			return made
		}
		return min(made, mostTurns)
	}
	eachReceiveQueue(t, func(t *testing.T, config qpactor.Config) {
		testenv.CheckLeaks(t)
		for side := range 2 {
			var mu sync.Mutex
			made := map[faulty.Call]int{}
			w := newWorld(t, loop.Config{}, faulty.Config{}, faulty.Config{})
			w.hosts()[side].SetHook(func(call faulty.Call) error {
				mu.Lock()
				defer mu.Unlock()
				made[call]++
				return nil
			})
			lifeCycle(w, config)
			w.conclude()
			require.Subset(t, slices.Collect(maps.Keys(made)), []faulty.Call{faulty.NewQP, faulty.Register, faulty.PostSend, faulty.Close})

			// Most of a turn is spent waiting, so they run side by side.
			var turns sync.WaitGroup
			room := make(chan struct{}, 8)
			for call, count := range made {
				for nth := 1; nth <= turnsFor(call, count, config); nth++ {
					room <- struct{}{}
					turns.Go(func() {
						defer func() { <-room }()
						t.Run(fmt.Sprintf("%s %s %d", []string{"client", "server"}[side], call, nth), func(t *testing.T) {
							failCall(t, config, side, call, nth)
						})
					})
				}
			}
			turns.Wait()
		}
	})
}

func failCall(t *testing.T, config qpactor.Config, side int, call faulty.Call, nth int) {
	w := newWorld(t, loop.Config{}, faulty.Config{}, faulty.Config{})
	defer w.conclude()
	w.trouble()
	failed := w.hosts()[side].FailNth(call, nth, syscall.EIO)
	lifeCycle(w, config)
	if p := w.pairs[0]; p.err != nil && side == 0 {
		assert.ErrorIs(t, p.err, syscall.EIO, "the dial's error is not the first real cause")
	}
	if failed() {
		w.heal()
		w.troubled = true
	}
}

// The SRQ fails after a connection has chosen it, and before that connection is known to the reactor.
func TestSRQThatFailsDuringTheHandshake(t *testing.T) {
	testenv.Require(t, verbs.CapSRQ|verbs.CapWaitsForReceive)
	w := start(t, faulty.Config{}, faulty.Config{})
	var failed atomic.Bool
	w.server.SetHook(func(call faulty.Call) error {
		if call == faulty.PostRecv && !failed.Swap(true) {
			return syscall.EIO
		}
		if call == faulty.NewQP {
			w.await(live, failed.Load, "no receive was posted")
		}
		return nil
	})
	w.trouble()
	assert.ErrorContains(t, w.dial(defaultConfig(), false).err, "shared receive queue")
	w.troubled = false
	assert.True(t, w.dial(defaultConfig(), false).client.roundTrip(live))
}

func TestOutOfQPsRefusesOnlyTheNewcomer(t *testing.T) {
	const limit = 3
	for _, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			faults := map[string]faulty.Config{side: {MaxQP: limit}}
			w := start(t, faults["client"], faults["server"])
			for range limit {
				require.NoError(t, w.dial(defaultConfig(), false).err)
			}
			for _, asks := range []bool{false, true} {
				w.troubled = true
				err := w.dial(defaultConfig(), asks).err
				w.troubled = false
				if side == "server" {
					assert.ErrorIs(t, err, qpactor.ErrOverloaded)
				} else {
					assert.ErrorIs(t, err, syscall.ENOMEM)
				}
				assert.ErrorContains(t, err, "QP")
				t.Log(err)
			}
			for _, p := range w.pairs[:limit] {
				assert.True(t, p.client.roundTrip(isolated))
			}

			first := w.pairs[0]
			first.client.close()
			w.await(bracketed, func() bool { return first.client.closes.Load()+first.server.closes.Load() == 2 }, "no OnClose")
			assert.True(t, w.dial(defaultConfig(), false).client.roundTrip(live))
		})
	}
}

func TestLesserDevices(t *testing.T) {
	for name, faults := range map[string]faulty.Config{
		"no SRQ":                  {Without: provider.CapSRQ},
		"no inline data":          {NoInline: true},
		"one SGE":                 {MaxSGE: 1},
		"no waiting for receives": {Without: provider.CapWaitsForReceive},
		"no last-WQE event":       {Without: provider.CapLastWQEEvent},
		"none of them":            {Without: provider.CapSRQ | provider.CapWaitsForReceive | provider.CapLastWQEEvent, NoInline: true, MaxSGE: 1},
	} {
		t.Run(name, func(t *testing.T) {
			faults.Garbage, faults.MaxDelay = true, unruly.MaxDelay
			w := start(t, faults, faults)
			exercise(w)
			p := w.dial(qpactor.Config{Raw: true}, false)
			for _, size := range []int{headerSize, 64, 65, 81, largestRaw} {
				var parts []origin
				if size%2 == 0 {
					parts = []origin{pooled}
				}
				require.True(t, p.client.send(answer, size, parts...))
			}
			w.await(intact, func() bool { return p.client.gotReplies.Load() == 5 }, "%v: replies are missing", p.client)
			if faults.Without&(provider.CapSRQ|provider.CapWaitsForReceive) != 0 {
				assert.Zero(t, w.server.Open()["SRQ"])
			}
		})
	}
}

func TestAskingALesserDeviceForTooMuch(t *testing.T) {
	w := start(t, faulty.Config{}, faulty.Config{NoInline: true})
	_, err := qpactor.Listen(w.server.loop, testenv.ListenAddr(), qpactor.Config{InlineSize: 64}, qpactor.Handler{})
	limit, ok := errors.AsType[*verbs.LimitError](err)
	require.True(t, ok, "%v", err)
	assert.Equal(t, "Config.InlineSize", limit.Field)
}
