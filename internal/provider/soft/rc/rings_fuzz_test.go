//go:build linux

package rc_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

// A fuzzer's input is a script of moves. Each is a byte for its kind, and two for its argument.
const (
	moveSize = 3
	maxMoves = 64
)

func script(moves ...[2]int) (encoded []byte) {
	for _, move := range moves {
		encoded = append(encoded, byte(move[0]), byte(move[1]>>8), byte(move[1]))
	}
	return encoded
}

// The subject's memory has a guard on each side of the window that the peer may change.
const (
	guardSize  = 4096
	windowAt   = guardSize
	windowSize = 1 << 16
)

// fuzzedPeer is a peer that follows a script.
type fuzzedPeer struct {
	*ringPeer
	window provider.MR
	// requests counts what has been posted to the subject.
	requests int
}

// fuzzScripts runs each script against a new subject, with begin first and then move for each move.
// Whatever the peer does, each request must complete once, and only the window may change.
func fuzzScripts(f *testing.F, begin func(p *fuzzedPeer), move func(p *fuzzedPeer, kind byte, argument int)) {
	d := softtest.NewDevice(f)
	d.RC.Rings.BusyTransfers = 1
	d.RC.Rings.BusyTime = 0
	shared := softtest.NewEnd(f, d)
	window := softtest.Own(shared.PD.Register(shared.Mem[windowAt:][:windowSize], softtest.AllAccess))(f)
	f.Fuzz(func(t *testing.T, subjectIsServer bool, moves []byte) {
		r := asClient
		if subjectIsServer {
			r = asServer
		}
		p := &fuzzedPeer{ringPeer: newRingPeer(t, shared, r), window: window}
		begin(p)
		for m := range slices.Chunk(moves[:min(len(moves)/moveSize, maxMoves)*moveSize], moveSize) {
			move(p, m[0], int(m[1])<<8|int(m[2]))
			p.serveSubject()
		}
		require.NoError(t, p.subject.QP.Modify(provider.QPAttr{State: provider.StateError}, provider.AttrState))
		require.Len(t, pollAll(p.subject), p.requests, "each request completes once")
		require.Zero(t, d.RC.HeldBytes.Load())
		for _, at := range []int{0, windowAt + windowSize} {
			require.True(t, bytes.Equal(make([]byte, guardSize), shared.Mem[at:][:guardSize]), "the guard at %d", at)
		}
	})
}

func (p *fuzzedPeer) postReceive() {
	p.subject.Receive(windowAt, windowSize)
	p.requests++
}

func (p *fuzzedPeer) postSend(size int) {
	p.subject.Send(windowAt+windowSize+guardSize, size)
	p.requests++
}

// tryWrite sends data through the socket. That fails once the subject has hung up.
func (p *fuzzedPeer) tryWrite(data []byte) { _, _ = p.Conn.Write(data) }

// The moves of FuzzRing.
const (
	stageSend = iota
	stageWrite
	stageRead
	stageByte
	flipStagedByte
	publishAllBut
	claimWritten
	claimRead
	claimWants
	useSocket
	postReceive
	postSend
	ringMoves
)

// FuzzRing has a peer put sound and broken frames in its ring, and claim any counts.
func FuzzRing(f *testing.F) {
	const large = 60000
	wrap := slices.Repeat([][2]int{{stageWrite, large}, {publishAllBut, 30000}, {publishAllBut, 0}}, 5)
	f.Add(true, script(wrap...))
	f.Add(false, script([2]int{stageSend, large}, [2]int{publishAllBut, 2}, [2]int{postReceive}, [2]int{useSocket}))
	f.Add(true, script([2]int{stageRead, large}, [2]int{postSend, large}, [2]int{publishAllBut}, [2]int{claimRead, 0x0401}))
	f.Add(false, script([2]int{stageWrite, 2000}, [2]int{flipStagedByte, 2015}, [2]int{publishAllBut}))
	f.Add(true, script([2]int{stageByte, 1}, [2]int{claimWants, 3}, [2]int{claimWritten, 0x1201}))
	// The high byte is a shift, and the low one a signed number.
	spread := func(argument int) uint64 { return uint64(int8(argument)) << (argument >> 8 % 64) }
	fuzzScripts(f, func(p *fuzzedPeer) { p.pair() }, func(p *fuzzedPeer, kind byte, argument int) {
		size := min(argument, rc.MaxPayload)
		// The largest sizes overrun the window.
		addr := p.window.Addr() + 1024
		switch kind % ringMoves {
		case stageSend:
			p.stage(p.frame(iwarp.OpSend, bytes.Repeat([]byte{'s'}, size)))
		case stageWrite:
			p.stage(softtest.Tagged(iwarp.OpWrite, p.window.RKey(), addr, string(bytes.Repeat([]byte{'w'}, size))))
		case stageRead:
			read := iwarp.ReadRequest{SourceSTag: p.window.RKey(), SourceOffset: addr, Size: uint32(size)}
			p.stage(p.frame(iwarp.OpReadRequest, read.Append(nil)))
		case stageByte:
			p.stage([]byte{byte(argument)})
		case flipStagedByte:
			p.ring(p.role)[(p.written-uint64(argument))%shm.RingSize]++
		case publishAllBut:
			p.claim(writtenAt, p.written-uint64(argument))
		case claimWritten:
			p.claim(writtenAt, p.written+spread(argument))
		case claimRead:
			p.claim(readAt, p.word(p.role.other(), writtenAt).Load()+spread(argument))
		case claimWants:
			p.claim(wantsAt, spread(argument))
		case useSocket:
			p.tryWrite(p.stepFrame(iwarp.RingStep{Kind: iwarp.RingLeave}))
		case postReceive:
			p.postReceive()
		case postSend:
			p.postSend(8 * argument)
		}
	})
}

// The moves of FuzzRingSteps. The argument of a step is its reason and its kind.
const (
	stepBySocket = iota
	stepByRing
	messageBySocket
	messageByRing
	takeReceive
	fillSocket
	stepMoves
)

// FuzzRingSteps has a peer send any steps in any order, from each stage of a pairing.
func FuzzRingSteps(f *testing.F) {
	step := func(kind iwarp.RingStepKind) [2]int { return [2]int{stepBySocket, int(kind)} }
	atLimit := [2]int{stepBySocket, int(provider.CarrierTCPAtLimit)<<8 | int(iwarp.RingDecline)}
	for _, subjectIsServer := range []bool{false, true} {
		f.Add(subjectIsServer, script(step(iwarp.RingSwitch), [2]int{messageByRing}, step(iwarp.RingLeave), step(iwarp.RingInvite)))
		f.Add(subjectIsServer, script([2]int{fillSocket}, step(iwarp.RingSwitch), step(iwarp.RingLeave), atLimit))
		f.Add(subjectIsServer, script(atLimit, [2]int{takeReceive}, [2]int{messageBySocket}, step(iwarp.RingOffer)))
		f.Add(subjectIsServer, script(step(iwarp.RingSwitch), [2]int{stepByRing, int(iwarp.RingSwitch)}))
	}
	// The script begins just before the peer's RingSwitch, from where it can reach the other stages.
	begin := func(p *fuzzedPeer) { p.prepareToSwitch() }
	fuzzScripts(f, begin, func(p *fuzzedPeer, kind byte, argument int) {
		// An invitation always names the peer's own mailbox, or the subject's.
		step := p.invitation
		step.Kind = iwarp.RingStepKind(argument % 8)
		step.Reason = uint8(argument >> 8)
		switch kind % stepMoves {
		case stepBySocket:
			p.tryWrite(p.stepFrame(step))
		case stepByRing:
			p.put(p.stepFrame(step))
		case messageBySocket:
			p.tryWrite(p.frame(iwarp.OpSend, nil))
		case messageByRing:
			p.put(p.frame(iwarp.OpSend, nil))
		case takeReceive:
			p.postReceive()
		case fillSocket:
			p.postSend(2 * shm.RingSize)
		}
	})
}
