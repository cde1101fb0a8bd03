package queues

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file has what some devices need around a READ: a separate pool on iWARP NICs, and proof on
// Soft-RoCE that all the bytes have come.

// smallestMTU is the most bytes that are sure to come in one packet.
const smallestMTU = 256

// sink is where one link's READs land on an iWARP NIC. There a READ's destination must be open to
// remote writes, and each request tells the peer its key. So neither another link's READs nor the
// user's bytes may lie under that key.
type sink struct {
	pool       *bufpool.Pool
	bufferWait bufferWait
}

// ReadPool returns the pool for the answers to the link's READs and atomics.
func (link *Link) ReadPool() *bufpool.Pool {
	d := link.Device
	if !d.Has(provider.QuirkReadNeedsRemoteWrite) {
		return d.Reads
	}
	if link.sink == nil {
		link.sink = &sink{pool: d.newPool(verbs.AccessRemoteWrite, bufpool.MaxSize)}
		d.mu.Lock()
		d.sinks[link.sink.pool] = struct{}{}
		d.mu.Unlock()
	}
	return link.sink.pool
}

// closeSink frees the link's sink, if it has one, after its QP has been destroyed. It is slow.
func (link *Link) closeSink() {
	if link.sink == nil {
		return
	}
	link.sink.pool.Close()
	d := link.Device
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.sinks, link.sink.pool)
}

// mayCompleteEarly reports whether wr, the latest request, is a READ that can succeed with bytes
// missing. On Soft-RoCE a READ of several packets can. The QP then fails straight away, so the
// success of any later request proves that the READ was whole.
func (link *Link) mayCompleteEarly(wr *provider.SendWR) bool {
	return wr.Opcode == provider.OpRead &&
		link.Device.Has(provider.QuirkReadCompletesEarly) &&
		wr.Count > 0 &&
		link.Device.batch.SGEs[wr.First].Length > smallestMTU
}

// EndReads makes sure that a request follows a READ that may complete early. The owner must call it
// after each series of READs, before it adds any other request and before the next post. It needs
// no HasRoom, because a slot is kept for it.
func (link *Link) EndReads() {
	if link.needsEndReads {
		link.splitLastRead()
	}
}

// splitLastRead makes the final bytes of the latest READ a READ of their own. The success of that
// short READ proves that the earlier bytes have come, and it fits one packet, so it needs no such
// proof itself.
//
// No other kind of request would do. A SEND might wait for the peer. An empty WRITE needs a right
// that the peer's QP may lack, and does the harm that isReading describes.
func (link *Link) splitLastRead() {
	read := *link.lastSend()
	into := &link.Device.batch.SGEs[read.First]
	headLength := (into.Length - 1) / smallestMTU * smallestMTU
	tail := Span{Addr: into.Addr + uint64(headLength), Length: into.Length - headLength, Key: into.LKey}
	into.Length = headLength

	wr := link.AddSend(provider.OpRead)
	wr.RemoteAddr = read.RemoteAddr + uint64(headLength)
	wr.RemoteKey = read.RemoteKey
	link.Gather(wr, tail)
	link.Track(wr, Resources{})
}

// isReading reports whether a READ is unanswered. While one is, no empty request may follow it. A
// Soft-RoCE peer whose latest request had no bytes ends the connection when it is asked to repeat a
// READ.
func (link *Link) isReading() bool { return !link.Confirmed(link.readsEnd) }
