package queues

import "time"

// A lost packet is resent at once if another follows it, since the peer then reports the gap. A lost last
// packet, or its lost acknowledgement, waits for the QP's timeout: half a second on RoCE. That timeout cannot
// be short, because seven of them end the connection, and Soft-RoCE ends one whose READ it repeats needlessly.
// So a link that has fallen quiet with requests unconfirmed posts an empty WRITE, as TCP sends a tail loss probe.

const (
	// A probe leaves between one and two periods after the link's last request.
	shortestTailPeriod = 20 * time.Millisecond
	// tailPeriodPerLink stretches the period for many links, so that a loop posts about 10,000 probes a second at most.
	tailPeriodPerLink = 50 * time.Microsecond
	// A second probe covers the loss of the first. More would only pile up behind a peer that is slow or gone.
	mostTailProbes = 2
)

// tailWatch is the links of a device that have sent lately. It belongs to the reactor.
type tailWatch struct{ tails []tail }

// tail is what a link had sent at the last look.
type tail struct {
	link   *Link
	sent   uint32
	looked bool
	probes uint8
}
