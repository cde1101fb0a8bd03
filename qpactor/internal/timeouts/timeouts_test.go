package timeouts_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/timeouts"
)

const (
	tick  = time.Second
	limit = 30 * tick
	// A limit that promises an end within its time runs out a tenth early.
	nearly = 27 * tick
	never  = time.Duration(0)
)

type seen = timeouts.Observation

var (
	blocked = timeouts.State{SendsBlocked: true}
	closing = timeouts.State{Closing: true}
)

// firstTime ticks a new Conn with the same observation until happened reports true of a verdict. It
// returns that verdict and its time, or never.
func firstTime(limits timeouts.Limits, o seen, happened func(timeouts.Verdict) bool) (time.Duration, timeouts.Verdict) {
	var clocks timeouts.Conn
	for now := tick; now <= 20*limit; now += tick {
		verdict := clocks.Tick(tick, limits, o)
		if happened(verdict) {
			return now, verdict
		}
	}
	return never, timeouts.Verdict{}
}

func expires(v timeouts.Verdict) bool { return v.Expired != timeouts.None }

func TestWhenEachOfAConnectionsLimitsRunsOut(t *testing.T) {
	var (
		peer      = timeouts.Limits{Peer: limit}
		idle      = timeouts.Limits{Idle: limit}
		stall     = timeouts.Limits{Stall: limit}
		closeOnly = timeouts.Limits{Close: limit}
	)
	for name, test := range map[string]struct {
		limits  timeouts.Limits
		seen    seen
		at      time.Duration
		expired timeouts.Expiry
	}{
		"no limits": {timeouts.Limits{}, seen{State: closing, PeerOwesBytes: true}, never, timeouts.None},

		"a silent peer":                     {peer, seen{}, nearly, timeouts.PeerSilent},
		"a peer that is heard":              {peer, seen{HeardPeer: true}, never, timeouts.None},
		"a peer that cannot be heard":       {peer, seen{OutOfReceives: true}, never, timeouts.None},
		"a keepalive behind moving data":    {peer, seen{KeepaliveIsBehindData: true}, never, timeouts.None},
		"an early keepalive ends no sooner": {peer, seen{PingWithin: tick}, nearly, timeouts.PeerSilent},

		"an idle connection":               {idle, seen{HeardPeer: true}, limit, timeouts.Idle},
		"messages are not idle":            {idle, seen{MessageMoved: true}, never, timeouts.None},
		"transfers are not idle":           {idle, seen{SendsMoved: true}, never, timeouts.None},
		"waiting for a turn is not idle":   {idle, seen{PeerWaitsForTurn: true}, never, timeouts.None},
		"nor is waiting for one there":     {idle, seen{OnlyPeerSeesProgress: true, PeerReportedProgress: true}, never, timeouts.None},
		"a closing connection is not idle": {idle, seen{State: closing}, never, timeouts.None},

		"blocked sends":                      {stall, seen{State: blocked, MessageMoved: true}, nearly, timeouts.SendsStalled},
		"blocked sends that move":            {stall, seen{State: blocked, SendsMoved: true}, never, timeouts.None},
		"blocked sends and a busy peer":      {stall, seen{State: blocked, PeerReportedProgress: true}, never, timeouts.None},
		"an unfinished message":              {stall, seen{PeerOwesBytes: true}, nearly, timeouts.MessageUnfinished},
		"an unfinished one that cannot come": {stall, seen{PeerOwesBytes: true, OutOfReceives: true}, never, timeouts.None},
		"an unfinished one explains a stall": {stall, seen{State: blocked, PeerOwesBytes: true}, nearly, timeouts.MessageUnfinished},

		"a close that stands still":       {closeOnly, seen{State: closing}, nearly, timeouts.CloseStalled},
		"a close whose sends move":        {closeOnly, seen{State: closing, SendsMoved: true}, never, timeouts.None},
		"a close that the peer draws out": {closeOnly, seen{State: closing, MessageMoved: true}, 10 * nearly, timeouts.CloseStalled},
		"no close":                        {closeOnly, seen{}, never, timeouts.None},

		"a dead peer explains a stall": {
			timeouts.Limits{Peer: limit, Stall: limit, Close: limit},
			seen{State: timeouts.State{Closing: true, SendsBlocked: true}}, nearly, timeouts.PeerSilent,
		},
	} {
		t.Run(name, func(t *testing.T) {
			at, verdict := firstTime(test.limits, test.seen, expires)
			assert.Equal(t, test.at, at)
			assert.Equal(t, test.expired, verdict.Expired)
		})
	}
}

func TestWhenAConnectionPingsOrTrims(t *testing.T) {
	all := timeouts.Limits{Peer: limit, Idle: limit, Stall: limit, Close: limit}
	keepalive := func(v timeouts.Verdict) bool { return v.SendKeepalive }
	asks := func(v timeouts.Verdict) bool { return v.AskForProgress }
	trims := func(v timeouts.Verdict) bool { return v.Trim }
	for name, test := range map[string]struct {
		seen seen
		what func(timeouts.Verdict) bool
		at   time.Duration
	}{
		"a silent peer gets a keepalive":           {seen{}, keepalive, limit / 3},
		"sooner if it may waste a turn":            {seen{PingWithin: 2 * tick}, keepalive, 2 * tick},
		"a peer that is heard gets none":           {seen{HeardPeer: true}, keepalive, never},
		"blocked sends ask for progress":           {seen{State: blocked}, asks, limit / 3},
		"a close asks":                             {seen{State: closing}, asks, limit / 3},
		"idleness asks if only the peer can tell":  {seen{OnlyPeerSeesProgress: true}, asks, limit / 3},
		"plain idleness does not ask":              {seen{}, asks, never},
		"an idle connection gives its memory back": {seen{}, trims, time.Second},
		"a busy one keeps it":                      {seen{MessageMoved: true}, trims, never},
	} {
		t.Run(name, func(t *testing.T) {
			at, _ := firstTime(all, test.seen, test.what)
			assert.Equal(t, test.at, at)
		})
	}
}

func TestASilentPeerGetsOneKeepaliveUntilItIsHeard(t *testing.T) {
	limits := timeouts.Limits{Peer: 6 * tick}
	var clocks timeouts.Conn
	for range 2 {
		assert.False(t, clocks.Tick(tick, limits, seen{}).SendKeepalive)
		assert.True(t, clocks.Tick(tick, limits, seen{}).SendKeepalive)
		assert.Zero(t, clocks.Unanswered())
		assert.False(t, clocks.Tick(tick, limits, seen{}).SendKeepalive)
		assert.Equal(t, tick, clocks.Unanswered())
		assert.False(t, clocks.Tick(tick, limits, seen{HeardPeer: true}).SendKeepalive)
		assert.Zero(t, clocks.Unanswered())
	}
}

func TestAPeerAlwaysGetsTimeToAnswerItsKeepalive(t *testing.T) {
	limits := timeouts.Limits{Peer: limit}
	var clocks timeouts.Conn
	verdict := clocks.Tick(2*limit, limits, seen{})
	assert.True(t, verdict.SendKeepalive)
	assert.Equal(t, timeouts.None, verdict.Expired)
	assert.Equal(t, timeouts.None, clocks.Tick(limit/3-1, limits, seen{}).Expired)
	assert.Equal(t, timeouts.PeerSilent, clocks.Tick(1, limits, seen{}).Expired)
}

func TestProgressStartsALimitAgain(t *testing.T) {
	limits := timeouts.Limits{Stall: limit}
	var clocks timeouts.Conn
	for range 3 {
		assert.Equal(t, timeouts.None, clocks.Tick(nearly-1, limits, seen{State: blocked}).Expired)
		assert.True(t, clocks.SendsAreStalled())
		assert.Equal(t, timeouts.None, clocks.Tick(tick, limits, seen{State: blocked, SendsMoved: true}).Expired)
		assert.False(t, clocks.SendsAreStalled())
	}
}

func TestOnlyLimitsThatApplySetThePaceOfTheSweep(t *testing.T) {
	limits := timeouts.Limits{Peer: 4 * tick, Idle: 3 * tick, Close: 2 * tick, Stall: tick}
	assert.Equal(t, limits.Idle, limits.Shortest(timeouts.State{}))
	assert.Equal(t, limits.Close, limits.Shortest(closing))
	assert.Equal(t, limits.Stall, limits.Shortest(blocked))
	assert.Equal(t, limits.Stall, limits.Shortest(timeouts.State{Assembling: true}))
	assert.Equal(t, limit, timeouts.Limits{Peer: limit, Idle: tick}.Shortest(closing))
	assert.Zero(t, timeouts.Limits{Stall: tick, Close: tick}.Shortest(timeouts.State{}))
}

func TestWhenEachOfAnEndpointsLimitsRunsOut(t *testing.T) {
	limits := timeouts.Limits{Idle: limit, Close: 2 * limit}
	for name, test := range map[string]struct {
		closing bool
		perTick timeouts.Counts
		at      time.Duration
		expired timeouts.Expiry
	}{
		"idle":                            {false, timeouts.Counts{}, limit, timeouts.Idle},
		"in use":                          {false, timeouts.Counts{Moved: 1}, never, timeouts.None},
		"a close that stands still":       {true, timeouts.Counts{}, 2 * nearly, timeouts.CloseStalled},
		"arrivals do not prolong a close": {true, timeouts.Counts{Moved: 1}, 2 * nearly, timeouts.CloseStalled},
		"a close whose datagrams leave":   {true, timeouts.Counts{Settled: 1}, never, timeouts.None},
	} {
		t.Run(name, func(t *testing.T) {
			var clocks timeouts.Endpoint
			var counts timeouts.Counts
			at, expired := never, timeouts.None
			for now := tick; now <= 20*limit && expired == timeouts.None; now += tick {
				counts.Moved += test.perTick.Moved
				counts.Settled += test.perTick.Settled
				expired = clocks.Tick(tick, limits, test.closing, counts)
				if expired != timeouts.None {
					at = now
				}
			}
			assert.Equal(t, test.at, at)
			assert.Equal(t, test.expired, expired)
		})
	}
}
