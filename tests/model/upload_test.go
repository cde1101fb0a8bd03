package model

import (
	"slices"
	"testing"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file is crowds of large messages.

const (
	// reassemblyLimit is every loop's. It has room for only two of a crowd's messages.
	reassemblyLimit = 512 << 10
	uploadSize      = 250 << 10
	// Only messages of a similar size wait for each other, and this is similar to the limit.
	slowSize = 300 << 10
	// unasked is the most that a sender brings of a message without a turn.
	unasked = 64 << 10
)

// upload is many senders with a large message each, and one more behind a slow link.
type upload struct {
	senders int
	places  bool
	// takesAll makes the slow message as large as the limit. With stops, its link falls silent inside it.
	takesAll, stops bool
}

// uploadTogether checks that the crowd stays near the limit, and that it needs nothing of the slow link.
func (w *world) uploadTogether(u upload) {
	if w.troubled {
		return
	}
	var crowd []*pair
	for i := range u.senders {
		crowd = append(crowd, w.dialBy(defaultConfig(), route{places: u.places && i%4 == 0}))
	}
	if slow := w.startSlowUpload(u); slow != nil {
		defer slow.relay.Throttle(0)
	}
	// Earlier steps may have left messages under way. A prompt sender and a slow one may each pass the limit.
	bound := w.server.reassembling() + reassemblyLimit*5/4 + 2*slowSize + int64(u.senders)*unasked/2 + 3*large
	for i, p := range crowd {
		if i == 1 && u.takesAll {
			p.client.send(keep, slowSize)
		} else {
			p.client.send(retain, uploadSize)
		}
	}
	w.await(isolated, func() bool {
		held := w.server.reassembling()
		w.check(bounded, held <= bound, "%+v: a loop holds %d bytes of messages, and should hold at most %d", u, held, bound)
		return !slices.ContainsFunc(crowd, func(p *pair) bool { return p.server.got.Load() < p.client.sent.Load() })
	}, "%+v: large messages never arrived", u)
}

// startSlowUpload returns nil on a device whose traffic cannot be slowed.
func (w *world) startSlowUpload(u upload) *pair {
	if deviceInfo().Transport != verbs.TransportIWARP {
		return nil
	}
	// No timeout may come to the crowd's aid.
	config := defaultConfig()
	config.PeerTimeout, config.StallTimeout = -1, -1
	p, size := w.dialBy(config, route{relayed: true}), slowSize
	if p.err != nil || !p.client.roundTrip(live) {
		return nil
	}
	if u.takesAll {
		size = reassemblyLimit
	}
	// It may be cut at the end of the run, or be ended for holding more than half of so small a limit.
	p.harmed.Store(true)
	if u.stops {
		p.relay.SilenceAfter(unasked)
	} else {
		p.relay.Throttle(4 * size)
	}
	server := p.server.conn.Load().Loop()
	before := server.Stats()
	p.client.send(keep, size)
	w.await(intact, func() bool {
		now := server.Stats()
		return now.ReassemblyBytes != before.ReassemblyBytes || now.MessagesReceived != before.MessagesReceived
	}, "%v: its message never began", p.client)
	return p
}

// reassembling returns the most that one of the host's loops holds of long messages.
func (h *host) reassembling() (most int64) {
	for _, l := range h.group.Loops() {
		most = max(most, l.Stats().ReassemblyBytes)
	}
	return most
}

func TestACrowdOfLargeMessagesPassesASilentOneThatHasTheWholeLimit(t *testing.T) {
	start(t, unruly, faulty.Config{}).uploadTogether(upload{senders: 12, places: true, takesAll: true, stops: true})
}
