package model

import (
	"flag"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
)

func TestMain(m *testing.M) {
	// The command line, which is parsed later, overrides these.
	for name, value := range map[string]string{
		"rapid.seed": "1", "rapid.checks": strconv.Itoa(testenv.Scale(40, 6)), "rapid.steps": "40",
		"rapid.shrinktime": "10s", "rapid.nofailfile": "true",
	} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	testenv.MainOnEachCarrier(m)
}

var (
	sizes     = rapid.OneOf(rapid.IntRange(headerSize, 100), rapid.IntRange(1000, 1050), rapid.IntRange(8180, 8200), rapid.IntRange(headerSize, long))
	anyOrigin = rapid.Map(rapid.IntRange(0, int(origins)-1), func(i int) origin { return origin(i) })
	loops     = rapid.SampledFrom([]loop.Config{{}, {Workers: 1}, {Inline: true}, {Workers: 2, Polling: loop.PollEvents}})
	calls     = rapid.SampledFrom([]faulty.Call{
		faulty.NextEvent, faulty.NewID, faulty.Bind, faulty.Listen, faulty.ResolveAddr, faulty.AddrResult, faulty.ResolveRoute,
		faulty.RouteResult, faulty.Connect, faulty.Accept, faulty.Reject, faulty.Disconnect, faulty.NewPD, faulty.Register,
		faulty.NewCompChannel, faulty.NextCQEvent, faulty.NewCQ, faulty.Arm, faulty.Poll, faulty.NewAsyncQueue, faulty.NextAsyncEvent,
		faulty.NewSRQ, faulty.NewQP, faulty.ModifyQP, faulty.PostSend, faulty.PostRecv, faulty.Close,
		faulty.Join, faulty.JoinResult, faulty.Leave, faulty.NewAH,
	})
)

// oneIn is true about once in n times, and shrinks to false.
func oneIn(t *rapid.T, n uint64, label string) bool {
	// rapid favours small numbers, so they are stirred.
	x := rapid.Uint64().Draw(t, label)
	return x != 0 && x*0x9e3779b97f4a7c15>>32%n == 0
}

func drawFaults(t *rapid.T) faulty.Config {
	faults := faulty.Config{
		Seed:     rapid.Uint64().Draw(t, "seed"),
		MaxDelay: rapid.SampledFrom([]time.Duration{0, 100 * time.Microsecond, time.Millisecond}).Draw(t, "delay"),
		Garbage:  true,
		// Each wait for a flush that never comes takes a quarter of a second.
		WithholdFlushes: oneIn(t, 20, "withhold flushes"),
		NoInline:        rapid.Bool().Draw(t, "no inline"),
		MaxSGE:          rapid.IntRange(0, 1).Draw(t, "SGEs"),
	}
	faults.Without = rapid.SampledFrom([]provider.Capabilities{0, provider.CapSRQ, provider.CapLastWQEEvent, provider.CapWaitsForReceive}).Draw(t, "without")
	return faults
}

// machine is the model's actions. What each must lead to is checked by the world.
type machine struct {
	*world
	config loop.Config
}

func (m *machine) anyHost(t *rapid.T) *host { return m.hosts()[rapid.IntRange(0, 1).Draw(t, "host")] }

// anyEnd is an end of one of the latest connections. If none of those can be used, it makes another.
func (m *machine) anyEnd(t *rapid.T) *end {
	back, isServer := rapid.IntRange(0, 2).Draw(t, "connection"), rapid.Bool().Draw(t, "server")
	untouched := func(p *pair) bool { return !p.closing.Load() && (m.troubled || !p.harmed.Load()) }
	latest := func() []*pair { return m.pairs[max(0, len(m.pairs)-3):] }
	if !slices.ContainsFunc(latest(), untouched) {
		m.dialBy(defaultConfig(), route{places: len(m.pairs)%2 == 0})
	}
	p := latest()[max(0, len(latest())-1-back)]
	if isServer {
		return p.server
	}
	return p.client
}

func (m *machine) drawDial(t *rapid.T) {
	config := defaultConfig()
	config.Raw = oneIn(t, 3, "raw")
	config.RecvDepth = rapid.SampledFrom([]int{0, 1, 2, 5}).Draw(t, "receive depth")
	config.SendDepth = rapid.SampledFrom([]int{0, 1, 2, 5}).Draw(t, "send depth")
	config.SharedRecvDepth = rapid.SampledFrom([]int{0, -1, 8}).Draw(t, "shared depth")
	m.dialBy(config, route{
		asks: rapid.Bool().Draw(t, "OnRequest"), handsOver: oneIn(t, 3, "AcceptWith"), places: rapid.Bool().Draw(t, "OnLargeMessage"),
	})
}

func (m *machine) drawSends(t *rapid.T) {
	e := m.anyEnd(t)
	for range rapid.IntRange(1, 8).Draw(t, "messages") {
		size := sizes.Draw(t, "size")
		if oneIn(t, 8, "large") {
			size += large - long
		}
		e.send(m.drawOrder(t, e), size, rapid.SliceOfN(anyOrigin, 0, 4).Draw(t, "parts")...)
	}
}

// drawOrder lets only clients ask for answers: two ends that both hold messages back for their replies stall by design.
func (m *machine) drawOrder(t *rapid.T, e *end) order {
	o := rapid.SampledFrom([]order{keep, retain, retainOften, answer, blank}).Draw(t, "order")
	if o == answer && e != e.pair.client {
		return keep
	}
	return o
}

func (m *machine) drawRead(t *rapid.T) {
	e, offset := m.anyEnd(t), rapid.IntRange(0, regionSize-1).Draw(t, "offset")
	size := rapid.IntRange(1, regionSize-offset).Draw(t, "size")
	for range rapid.SampledFrom([]int{1, 20}).Draw(t, "reads") {
		e.read(offset, size)
	}
}

func (m *machine) drawHandlerWait(t *rapid.T) {
	e, blocks := m.anyEnd(t), rapid.Bool().Draw(t, "blocks")
	switch {
	case m.config.Inline:
	case blocks && m.config.Workers != 1:
		e.blockPeer(func() { m.dial(defaultConfig(), false).client.roundTrip(isolated) })
	default:
		e.makePeerRead()
	}
}

func (m *machine) drawEnding(t *rapid.T) {
	endings := []func(*end){(*end).close, (*end).abort, (*end).abortOnPausedPeer, (*end).breakQP, (*end).crashPeer}
	ending, e := endings[rapid.IntRange(0, len(endings)-1).Draw(t, "ending")], m.anyEnd(t)
	if oneIn(t, 3, "under endless work") {
		busy := []*end{e, e.peer}[rapid.IntRange(0, 1).Draw(t, "at the peer")]
		busy.keepGoing(rapid.Bool().Draw(t, "timers"))
		// Behind a pause the work would go on, rightly, for the rest of the run.
		defer busy.resume()
	}
	ending(e)
}

func (m *machine) drawTransfer(t *rapid.T) {
	size := scratchSize() - rapid.IntRange(0, scratchSize()-1).Draw(t, "bytes short of the region")
	if oneIn(t, 2, "gives up") {
		m.anyEnd(t).giveUp(abandonment{
			attempt: attempt(rapid.IntRange(0, int(attempts)-1).Draw(t, "attempt")), size: size, memory: anyOrigin.Draw(t, "memory"),
			patience: time.Duration(rapid.IntRange(0, 2000).Draw(t, "microseconds")) * time.Microsecond,
			backlog:  rapid.SampledFrom([]int{0, 100, 300}).Draw(t, "messages in front"),
		})
		return
	}
	m.anyEnd(t).transfer(longTransfer{
		size: size, content: rapid.IntRange(0, 255).Draw(t, "content"), announced: rapid.Bool().Draw(t, "announced"),
		unfilled: rapid.IntRange(0, size).Draw(t, "bytes left unfilled"),
		segments: rapid.SampledFrom([]int{1, 2, 50}).Draw(t, "segments"),
		source:   anyOrigin.Draw(t, "source"), destination: anyOrigin.Draw(t, "destination"),
	})
}

func (m *machine) drawBadPeers(t *rapid.T) {
	if oneIn(t, 5, "large messages") {
		m.uploadTogether(upload{
			senders: rapid.IntRange(8, 12).Draw(t, "senders"), places: rapid.Bool().Draw(t, "OnLargeMessage"),
			// A slow message that takes the whole limit holds up the next one for half a second.
			takesAll: oneIn(t, 16, "the slow one takes all"), stops: rapid.Bool().Draw(t, "the slow link stops"),
		})
		return
	}
	if rapid.Bool().Draw(t, "crowd") {
		m.crowd(rapid.IntRange(1, 3).Draw(t, "MaxConns"), rapid.Bool().Draw(t, "raw"))
		return
	}
	config := defaultConfig()
	config.SharedRecvDepth = rapid.SampledFrom([]int{0, -1}).Draw(t, "shared depth")
	m.strand(config, rapid.IntRange(1, long-1).Draw(t, "bytes that pass"))
}

func (m *machine) drawMembership(t *rapid.T) {
	actions := []func(*member, int){
		(*member).join, (*member).leave, (*member).publish, (*member).lose,
		func(e *member, _ int) { e.close() }, func(e *member, _ int) { e.closeUnderEndlessWork() },
	}
	for range rapid.IntRange(1, 4).Draw(t, "actions") {
		h, group := m.anyHost(t), rapid.IntRange(0, len(groups)-1).Draw(t, "group")
		action := actions[rapid.IntRange(0, len(actions)-1).Draw(t, "join, leave, publish, lose or close")]
		if e := m.member(h); e != nil {
			action(e, group)
		}
	}
}

func (m *machine) drawUpheaval(t *rapid.T) {
	h := m.anyHost(t)
	kind := rapid.SampledFrom([]string{"fail a call", "shut down", "remove device", "break CQs", "break SRQs"}).Draw(t, "kind")
	if kind != "shut down" && m.troubled {
		m.heal()
		return
	}
	switch kind {
	case "shut down":
		m.restart(h, rapid.Bool().Draw(t, "graceful"))
	case "fail a call":
		m.trouble()
		h.FailNth(calls.Draw(t, "call"), rapid.IntRange(1, 3).Draw(t, "nth"), syscall.EIO)
	case "remove device":
		m.trouble()
		h.RemoveDevices()
	case "break CQs":
		m.trouble()
		h.BreakCQs()
	case "break SRQs":
		m.trouble()
		h.BreakSRQs()
	}
}

func TestModel(t *testing.T) {
	testenv.CheckLeaks(t)
	rapid.Check(t, func(t *rapid.T) {
		m := &machine{config: loops.Draw(t, "loop")}
		m.world = newWorldOfGroups(t, rapid.IntRange(1, 2).Draw(t, "loops in a group"), m.config, drawFaults(t), drawFaults(t))
		defer m.conclude()
		t.Repeat(map[string]func(*rapid.T){
			"":     func(*rapid.T) { m.requireKept() },
			"dial": m.drawDial,
			"send": m.drawSends,
			"flood": func(t *rapid.T) {
				e := m.anyEnd(t)
				e.flood(m.drawOrder(t, e), sizes.Draw(t, "size"))
			},
			"read":              m.drawRead,
			"long transfer":     m.drawTransfer,
			"bad peers":         m.drawBadPeers,
			"migrate":           func(t *rapid.T) { m.anyEnd(t).migrate(rapid.IntRange(0, 1).Draw(t, "channel")) },
			"flush":             func(t *rapid.T) { m.anyEnd(t).flush() },
			"do":                func(t *rapid.T) { m.anyEnd(t).do() },
			"pause":             func(t *rapid.T) { m.anyEnd(t).pause() },
			"drain":             func(t *rapid.T) { m.anyEnd(t).pair.drain() },
			"wait in a handler": m.drawHandlerWait,
			"end":               m.drawEnding,
			"multicast":         m.drawMembership,
			"upheaval":          m.drawUpheaval,
		})
	})
}
