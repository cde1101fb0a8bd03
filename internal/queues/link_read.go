package queues

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file has what some devices need around a READ.

// sink is where one link's READs land on an iWARP NIC. Their destination must be open to remote writes there, and
// each request tells the peer its key. So no other link's READs, and no user's bytes, may lie under that key.
type sink struct {
	pool *bufpool.Pool
	starvation
}

// ReadPool returns the pool for the answers to the link's READs and atomics.
func (k *Link) ReadPool() *bufpool.Pool {
	d := k.Device
	if !d.Has(provider.QuirkReadNeedsRemoteWrite) {
		return d.Reads
	}
	if k.sink == nil {
		k.sink = &sink{pool: d.newPool(verbs.AccessRemoteWrite, bufpool.MaxSize)}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.sinks[k.sink.pool] = struct{}{}
	}
	return k.sink.pool
}

// closeSink is for a link whose QP has been destroyed. It is slow.
func (k *Link) closeSink() {
	if k.sink == nil {
		return
	}
	k.sink.pool.Close()
	d := k.Device
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.sinks, k.sink.pool)
}

// smallestMTU is the most bytes that are sure to come in one packet.
const smallestMTU = 256

// mayCompleteEarly reports whether wr, the latest request, can succeed with bytes missing.
// Soft-RoCE fails the QP straight after such a READ, so the success of any later request vouches for it.
func (k *Link) mayCompleteEarly(wr *provider.SendWR) bool {
	return wr.Opcode == provider.OpRead && k.Device.Has(provider.QuirkReadCompletesEarly) &&
		wr.Count > 0 && k.Device.batch.SGEs[wr.First].Length > smallestMTU
}

// EndReads must follow each run of READs, before any other request and before the next post. It needs no Room.
func (k *Link) EndReads() {
	if k.unvouched {
		k.splitLastRead()
	}
}

// splitLastRead makes the end of the latest READ a request of its own, which vouches for the rest and is too short to need that itself.
// A SEND might wait for the peer. An empty WRITE needs a right that the peer's QP may lack, and does the harm that isReading describes.
func (k *Link) splitLastRead() {
	b := &k.Device.batch
	read := *k.lastSend()
	into := &b.SGEs[read.First]
	head := (into.Length - 1) / smallestMTU * smallestMTU
	tail := Span{Addr: into.Addr + uint64(head), Length: into.Length - head, Key: into.LKey}
	into.Length = head

	wr := k.AddSend(provider.OpRead)
	wr.RemoteAddr, wr.RemoteKey = read.RemoteAddr+uint64(head), read.RemoteKey
	k.Gather(wr, tail)
	k.Track(wr, Resources{})
}

// isReading reports whether a READ is unanswered. While one is, no empty request may follow it: a Soft-RoCE
// peer whose latest request had no bytes ends the connection when it is asked to repeat a READ.
func (k *Link) isReading() bool { return !k.Confirmed(k.lastRead) }
