package queues

import "time"

// A lost packet is resent at once if another follows it, since the peer then reports the gap. A lost last
// packet, or its lost acknowledgement, waits for the QP's timeout: half a second on RoCE. That timeout cannot
// be short, because seven of them end the connection, and Soft-RoCE ends one whose READ it repeats needlessly.
// So a link that has fallen quiet with requests unconfirmed posts an empty WRITE, as TCP sends a tail loss probe.

const (
	// A probe leaves between one and two periods after the link's last request.
	shortestTailPeriod = 20 * time.Millisecond
	// tailPeriodPerLink stretches the period for many links, which bounds the time spent looking at them.
	tailPeriodPerLink = 50 * time.Microsecond
	// A second probe covers the loss of the first. More would only pile up behind a peer that is slow or gone.
	mostTailProbes = 2
	// An overloaded device answers late, and probes for all that is late would overload it further.
	// So only this many leave in a period, and the other links are left to their timeouts.
	probesPerPeriod = 8
	// A quiet send stays unconfirmed, so each lone one would draw a probe. A completion costs less than
	// that, so a link that has rested asks for one in its first few posts.
	signalledAfterRest = 4
)

// tailWatch is the links of a device that have sent lately. It belongs to the reactor.
type tailWatch struct {
	tails []tail
	// timer runs while there are tails. It is kept, so that steady traffic allocates nothing.
	timer *time.Timer
}

// tail is what a link had sent at the last look.
type tail struct {
	link   *Link
	sent   uint32
	looked bool
	probes uint8
}

// WatchTail has the link probe for lost last packets. Its peer must allow an empty WRITE.
func (k *Link) WatchTail() { k.wantsWatch, k.signalsOwed = true, signalledAfterRest+1 }

// leaveRest is for the first few posts of a link whose tail is to be watched.
func (k *Link) leaveRest() {
	k.signalsOwed--
	k.signals = k.signalsOwed > 0 || !k.quiet
	if k.wantsWatch {
		k.Device.afterPost = append(k.Device.afterPost, k)
	}
}

// watchTails follows a post. It comes afterwards, so that no message waits for the timer to be set.
func (d *Device) watchTails() {
	for _, k := range d.afterPost {
		if k.wantsWatch && !k.Idle() {
			k.wantsWatch = false
			d.tails.tails = append(d.tails.tails, tail{link: k})
			if len(d.tails.tails) == 1 {
				d.scheduleTailCheck()
			}
		}
	}
	clear(d.afterPost)
	d.afterPost = d.afterPost[:0]
}

func (d *Device) scheduleTailCheck() {
	w := &d.tails
	period := max(shortestTailPeriod, time.Duration(len(w.tails))*tailPeriodPerLink)
	if w.timer == nil {
		w.timer = d.set.host.After(period, d.checkTails)
	} else {
		w.timer.Reset(period)
	}
}

func (d *Device) checkTails() {
	w := &d.tails
	kept, allowance := w.tails[:0], probesPerPeriod
	for _, t := range w.tails {
		if t.check(&allowance) {
			kept = append(kept, t)
		} else {
			t.link.WatchTail()
		}
	}
	clear(w.tails[len(kept):])
	w.tails = kept
	if len(kept) > 0 {
		d.scheduleTailCheck()
	}
}

// check spends one of allowance on a probe if the link has been quiet since the last look. It reports whether to look again.
func (t *tail) check(allowance *int) bool {
	k := t.link
	switch {
	case k.stopped || k.sendsFailed || k.Idle():
		return false
	case !t.looked || t.sent != k.sent || k.isReading():
		t.looked, t.probes = true, 0
	case t.probes == mostTailProbes || *allowance == 0 || !k.Room():
		return false
	default:
		k.PostEmptyWrite()
		t.probes++
		*allowance--
	}
	t.sent = k.sent
	return true
}
