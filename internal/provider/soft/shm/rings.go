//go:build linux

package shm

import (
	"sync/atomic"
	"unsafe"
)

const (
	// RingSize is how many bytes each direction holds. With half as many, a writer of large messages
	// keeps running out of room, and they move a third slower.
	RingSize = 512 << 10
	// SegmentSize is the size of one connection's shared memory.
	SegmentSize = int(unsafe.Sizeof(layout{}))

	// ampleRoom is how much of a ring must be free before a writer that found it full goes on.
	// Waking the writer for less would cost a system call for every few bytes.
	ampleRoom = RingSize / 2
	// lineSize keeps the words apart. It is two cache lines, because processors fetch them in
	// pairs.
	lineSize    = 128
	controlSize = 4096
)

// Wants is a set of reasons for which an end asks to be woken.
type Wants uint32

// An end wants bytes to read, or room to write.
const (
	WantsBytes Wants = 1 << iota
	WantsRoom
)

// control holds the words that one end writes, and the other reads.
//
// An end sets its counts and its wants with Swap, because that must take effect before its next
// look at the peer's words. With the race detector, a Store to mapped memory can take effect later.
type control struct {
	// written and read count the bytes that this end has put in its ring, and has taken from the
	// other's.
	written atomic.Uint64
	_       [lineSize - 8]byte
	read    atomic.Uint64
	_       [lineSize - 8]byte
	// wants holds a Wants. The other end clears it when it rings this end's doorbell.
	wants atomic.Uint32
	// closed is set by an end that lets go of the rings, and so tells a close from a crash.
	closed atomic.Uint32
	_      [controlSize/2 - 2*lineSize - 8]byte
}

// layout is a segment's contents. Each array is indexed by an end.
type layout struct {
	controls [2]control
	rings    [2][RingSize]byte
}

// end says which half of a segment a process writes.
type end uint8

const (
	// creator is the end that made the segment, and joiner is the end that received it.
	creator end = iota
	joiner
)

// Rings is one end's view of a segment. Its owner's lock guards it, and none of its methods blocks.
//
// The peer can change any byte of the segment at any time. So this end keeps its own counts in
// private memory, and checks each of the peer's counts after it has loaded it once.
type Rings struct {
	own, peer *control
	out, in   *[RingSize]byte
	// written counts the bytes that Put has copied, and read those that Take has.
	written, read uint64
	// peerRead is the peer's count when it was last loaded.
	peerRead uint64
	// wanted is what SetWants last asked for.
	wanted  Wants
	corrupt bool

	// Doorbell is rung to wake this end.
	Doorbell     Doorbell
	peerDoorbell Doorbell
	mapping      []byte
	// unchecked is the segment's descriptor until Confirm has checked its seals, and then noFD.
	unchecked int
}

func newRings(mapping []byte, side end, doorbells [2]Doorbell) *Rings {
	shared := (*layout)(unsafe.Pointer(&mapping[0]))
	other := 1 - side
	return &Rings{
		own:          &shared.controls[side],
		peer:         &shared.controls[other],
		out:          &shared.rings[side],
		in:           &shared.rings[other],
		Doorbell:     doorbells[side],
		peerDoorbell: doorbells[other],
		mapping:      mapping,
		unchecked:    noFD,
	}
}

// Corrupt reports whether one of the peer's counts was impossible. Nothing moves after that.
func (r *Rings) Corrupt() bool { return r.corrupt }

// HasBytes reports whether Take would find bytes, or find the rings corrupt.
func (r *Rings) HasBytes() bool { return r.peer.written.Load() != r.read }

// Take moves the oldest bytes of the peer's ring to buffer, and returns how many it moved. If a
// page of buffer is gone, the copy faults and no byte counts as taken. Acknowledge must follow.
func (r *Rings) Take(buffer []byte) int {
	unread := r.peer.written.Load() - r.read
	if unread > RingSize || r.corrupt {
		r.corrupt = true
		return 0
	}
	buffer = buffer[:min(len(buffer), int(unread))]
	n := copy(buffer, r.in[r.read%RingSize:])
	if n < len(buffer) {
		copy(buffer[n:], r.in[:])
	}
	r.read += uint64(len(buffer))
	return len(buffer)
}

// Acknowledge gives the peer the room that Take has freed.
func (r *Rings) Acknowledge() {
	r.own.read.Swap(r.read)
	if r.peerWants(WantsRoom) && r.peer.written.Load()-r.read <= RingSize-ampleRoom {
		r.wakePeer()
	}
}

// Room returns how many bytes Put can take. It consults the peer's count only if it knows of fewer
// than enough, because that costs a cache miss at both ends.
func (r *Rings) Room(enough int) int {
	if r.knownRoom() < enough {
		r.loadPeerRead()
	}
	if r.corrupt {
		return 0
	}
	return r.knownRoom()
}

// HasAmpleRoom reports whether a writer that found the ring full should go on, or would find the
// rings corrupt.
func (r *Rings) HasAmpleRoom() bool { return r.Room(ampleRoom) >= ampleRoom || r.corrupt }

func (r *Rings) knownRoom() int { return RingSize - int(r.written-r.peerRead) }

func (r *Rings) loadPeerRead() {
	read := r.peer.read.Load()
	if r.written-read > RingSize {
		r.corrupt = true
		return
	}
	r.peerRead = read
}

// Put copies as much of data as fits to this end's ring, and returns how much that was. The peer
// sees the bytes after Publish.
func (r *Rings) Put(data []byte) int {
	data = data[:min(len(data), r.Room(len(data)))]
	n := copy(r.out[r.written%RingSize:], data)
	if n < len(data) {
		copy(r.out[:], data[n:])
	}
	r.written += uint64(len(data))
	return len(data)
}

// Publish shows the peer all that Put has copied.
func (r *Rings) Publish() {
	r.own.written.Swap(r.written)
	if r.peerWants(WantsBytes) {
		r.wakePeer()
	}
}

func (r *Rings) peerWants(reason Wants) bool { return Wants(r.peer.wants.Load())&reason != 0 }

func (r *Rings) wakePeer() {
	r.peer.wants.Store(0)
	r.peerDoorbell.Ring()
}

// SetWants has the peer ring Doorbell, once, as soon as this end can have any of wants. If it can
// already, SetWants rings the doorbell itself.
func (r *Rings) SetWants(wants Wants) {
	if wants == 0 && r.wanted == 0 {
		return
	}
	r.wanted = wants
	// The store comes before the look at the peer's counts, and the peer stores its counts before
	// it looks at this word. So at least one of the two ends sees what the other has done.
	if Wants(r.own.wants.Load()) != wants {
		r.own.wants.Swap(uint32(wants))
	}
	if r.CanHave(wants) {
		r.Doorbell.Ring()
	}
}

// CanHave reports whether any of wants is met.
func (r *Rings) CanHave(wants Wants) bool {
	return (wants&WantsBytes != 0 && r.HasBytes()) || (wants&WantsRoom != 0 && r.HasAmpleRoom())
}

// PeerLeftBytesUnread reports whether a peer that has gone was stopped before it could close the
// rings, and had not read all that was written.
func (r *Rings) PeerLeftBytesUnread() bool {
	return r.peer.closed.Load() == 0 && r.peer.read.Load() != r.written
}
