package window

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

const least, slack = 2 << 20, 150 * time.Microsecond

var rule = Rule{Least: least, Slack: slack}

// path is a link on a fake clock. It takes one request after another, and then has a delay.
type path struct {
	rate  float64
	delay time.Duration
	now   time.Time
	// busyUntil is when the link will have taken all that has been started.
	busyUntil time.Time
}

func (p *path) clock() time.Time { return p.now }

// move keeps the window full until it has moved total bytes. It returns the share of the link's
// rate that they got, and the longest that a request waited in the second half.
func (p *path) move(w *Window, total int) (share float64, longestWait time.Duration) {
	type request struct {
		size int
		due  time.Time
	}
	var out []request
	began := p.now
	for started := 0; started < total || len(out) > 0; {
		for started < total && w.HasRoom() {
			size := w.SliceSize()
			w.Start(size, p.clock)
			started += size
			wait := max(p.busyUntil.Sub(p.now), 0)
			if started > total/2 {
				longestWait = max(longestWait, wait)
			}
			p.busyUntil = p.now.Add(wait + p.timeFor(size))
			out = append(out, request{size: size, due: p.busyUntil.Add(p.delay)})
		}
		p.now = out[0].due
		w.Finish(out[0].size, p.clock)
		out = out[1:]
	}
	return p.timeFor(total).Seconds() / p.now.Sub(began).Seconds(), longestWait
}

func (p *path) timeFor(size int) time.Duration {
	return time.Duration(float64(size) / p.rate * float64(time.Second))
}

func TestAWindowFillsItsPathAndKeepsTheQueueShort(t *testing.T) {
	for name, p := range map[string]*path{
		"400 Gb/s in a rack":         {rate: 50e9, delay: 4 * time.Microsecond},
		"400 Gb/s between buildings": {rate: 50e9, delay: 500 * time.Microsecond},
		"10 Gb/s between cities":     {rate: 1.25e9, delay: 10 * time.Millisecond},
		"100 Mb/s":                   {rate: 12.5e6, delay: time.Millisecond},
	} {
		p.now = time.Unix(1000, 0)
		w := New(rule, 0)
		share, wait := p.move(&w, int(4*p.rate))
		assert.Greater(t, share, 0.95, name)
		assert.Less(t, wait, 2*p.delay+2*slack+p.timeFor(least), name)
	}
}

func TestAWindowShrinksWhenThePathSlowsDown(t *testing.T) {
	p := &path{rate: 1e9, delay: 10 * time.Millisecond, now: time.Unix(1000, 0)}
	w := New(rule, 0)
	p.move(&w, 1<<30)
	assert.Greater(t, w.Size(), 16<<20)
	p.rate = 10e6
	p.move(&w, 256<<20)
	assert.Equal(t, least, w.Size())
}

func TestAWindowFollowsAPathThatHasBecomeLonger(t *testing.T) {
	p := &path{rate: 1e9, delay: 10 * time.Microsecond, now: time.Unix(1000, 0)}
	w := New(rule, 0)
	p.move(&w, 1<<30)
	p.delay = 20 * time.Millisecond
	p.now = p.now.Add(staleAfter)
	share, _ := p.move(&w, 8<<30)
	assert.Greater(t, share, 0.9)
}

func TestLoneSmallRequestsLeaveAWindowAsItIs(t *testing.T) {
	p := &path{rate: 1e9, delay: 10 * time.Millisecond, now: time.Unix(1000, 0)}
	w := New(rule, 0)
	p.move(&w, 1<<30)
	grown := w.Size()
	for range 100 {
		w.Start(8<<10, p.clock)
		p.now = p.now.Add(p.delay)
		w.Finish(8<<10, p.clock)
	}
	assert.Equal(t, grown, w.Size())
	assert.Zero(t, w.InFlight())
}

func TestAWindowKeepsToItsLimits(t *testing.T) {
	for fixed, want := range map[int]int{0: Largest, 1: 1, 8 << 20: 8 << 20} {
		p := &path{rate: 50e9, delay: 100 * time.Millisecond, now: time.Unix(1000, 0)}
		w := New(rule, fixed)
		p.move(&w, 32*want)
		assert.Equal(t, want, w.Size())
	}
}
