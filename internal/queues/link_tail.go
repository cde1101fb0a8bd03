package queues

import "time"

// A lost packet is resent at once if another follows it, because the peer then reports the gap. But
// a lost last packet, or the loss of its acknowledgement, waits for the QP's timeout, which is half
// a second on RoCE. That timeout cannot be short: seven of them end the connection, and Soft-RoCE
// ends a connection whose READ it repeats needlessly.
//
// So a link that has fallen silent with requests unconfirmed posts an empty WRITE, as TCP sends a
// tail loss probe. All of this file runs on the reactor.

const (
	// shortestTailPeriod is the least time between two checks. A probe leaves between one and two
	// periods after the link's last request.
	shortestTailPeriod = 20 * time.Millisecond
	// tailPeriodPerLink stretches the period for many links, which bounds the time spent checking
	// them.
	tailPeriodPerLink = 50 * time.Microsecond
	// maxTailProbes allows for the loss of the first probe. More would only pile up behind a peer
	// that is slow or gone.
	maxTailProbes = 2
	// probesPerPeriod bounds the probes of all the device's links, and the rest are left to their
	// timeouts. An overloaded device answers late, and probing for all that is late would add to
	// its load.
	probesPerPeriod = 8
	// signalledAfterRest is how many posts ask for a completion after a link has rested, which
	// means that it has left the watch. A send that asks for none stays unconfirmed, so each lone
	// send would otherwise draw a probe, which costs more.
	signalledAfterRest = 4
)

// tailWatch holds the links of one device that have sent lately. It belongs to the reactor.
type tailWatch struct {
	tails []tail
	// timer runs while there are tails. It is reused, so that steady traffic allocates nothing.
	timer *time.Timer
}

// tail is the state of one watched link.
type tail struct {
	link *Link
	// sent is the link's count of requests at the last check. It is valid once checked is set.
	sent    uint32
	checked bool
	// probes counts the probes since the link last sent anything else.
	probes uint8
}

// WatchTail has the link probe for lost last packets, from its next send on. Its peer must allow an
// empty WRITE.
func (link *Link) WatchTail() {
	link.wantsTailWatch = true
	link.signalsOwed = signalledAfterRest + 1
}

// watchTails begins to watch the links that have just sent after a rest, and empties toldOfPost. It
// comes after the post, so that no message waits for the timer to be set.
func (d *Device) watchTails() {
	for _, link := range d.toldOfPost {
		if !link.wantsTailWatch || link.Idle() {
			continue
		}
		link.wantsTailWatch = false
		d.tails.tails = append(d.tails.tails, tail{link: link})
		if len(d.tails.tails) == 1 {
			d.scheduleTailCheck()
		}
	}
	clear(d.toldOfPost)
	d.toldOfPost = d.toldOfPost[:0]
}

func (d *Device) scheduleTailCheck() {
	watch := &d.tails
	period := max(shortestTailPeriod, time.Duration(len(watch.tails))*tailPeriodPerLink)
	if watch.timer == nil {
		watch.timer = d.set.host.After(period, d.checkTails)
	} else {
		watch.timer.Reset(period)
	}
}

// checkTails checks each watched link. One that needs no more checks rests until its next send.
func (d *Device) checkTails() {
	watch := &d.tails
	kept := watch.tails[:0]
	probesLeft := probesPerPeriod
	for _, t := range watch.tails {
		if t.check(&probesLeft) {
			kept = append(kept, t)
		} else {
			t.link.WatchTail()
		}
	}
	clear(watch.tails[len(kept):])
	watch.tails = kept
	if len(kept) > 0 {
		d.scheduleTailCheck()
	}
}

// check posts a probe, and takes it from probesLeft, if the link has sent nothing since the last
// check. It reports whether the link needs another check.
func (t *tail) check(probesLeft *int) (checkAgain bool) {
	link := t.link
	if link.stopped || link.sendsFailed || link.Idle() {
		return false
	}
	isSilent := t.checked && t.sent == link.sent
	switch {
	case !isSilent || link.isReading():
		t.checked = true
		t.probes = 0
	case t.probes == maxTailProbes || *probesLeft == 0 || !link.HasRoom():
		return false
	default:
		link.AddEmptyWrite()
		t.probes++
		*probesLeft--
	}
	t.sent = link.sent
	return true
}
