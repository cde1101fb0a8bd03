//go:build linux

package rc_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

// neighbours is a healthy connection on rings, whose server shares its queues with the subjects.
type neighbours struct{ client, server *softtest.End }

func newNeighbours(t *testing.T) neighbours {
	t.Setenv(rc.RingsVariable, "always")
	client, server := softtest.Pair(t)
	softtest.ExchangeUntil(client, server, provider.CarrierSharedMemory)
	return neighbours{client, server}
}

// run gives test a peer whose subject has the role r, and then checks on the neighbours.
func (n neighbours) run(t *testing.T, name string, r role, test func(t *testing.T, p *ringPeer)) {
	t.Run(name, func(t *testing.T) { test(t, newRingPeer(t, n.server, r)) })
	pollAll(n.server)
	softtest.Exchange(n.client, n.server)
	require.Equal(t, provider.CarrierSharedMemory, n.server.Carrier())
}

func TestAPeerThatScribblesOnTheRingsEndsOnlyItsConnection(t *testing.T) {
	const corrupted = "corrupted the shared memory"
	// A writer looks at the reader's count only when it runs short of room.
	overfill := func(p *ringPeer) { p.subject.Send(0, 2*shm.RingSize) }
	noise := func(b []byte) { _, _ = rand.NewChaCha8([32]byte{}).Read(b) }
	eachRole(t, func(t *testing.T, r role) {
		n := newNeighbours(t)
		for name, c := range map[string]struct {
			scribble func(p *ringPeer)
			cause    string
		}{
			"more written than fits": {func(p *ringPeer) { p.claim(writtenAt, p.written+shm.RingSize+1) }, corrupted},
			"written goes back":      {func(p *ringPeer) { p.claim(writtenAt, p.written-1) }, corrupted},
			"written is negative":    {func(p *ringPeer) { p.claim(writtenAt, 1<<63) }, corrupted},
			"more read than written": {func(p *ringPeer) {
				p.claim(readAt, 4*shm.RingSize)
				overfill(p)
			}, corrupted},
			"read goes back": {func(p *ringPeer) {
				p.claim(readAt, math.MaxUint64-shm.RingSize)
				overfill(p)
			}, corrupted},
			"a ring of zeros": {func(p *ringPeer) { p.put(make([]byte, shm.RingSize)) }, iwarp.FaultMalformed.Error()},
			"a ring of noise": {func(p *ringPeer) {
				noise(p.ring(p.role))
				p.claim(writtenAt, p.written+shm.RingSize)
			}, "this side ended the connection"},
			"noise everywhere": {func(p *ringPeer) {
				noise(p.segment)
				p.claim(wantsAt, math.MaxUint64)
			}, corrupted},
			"a WRITE out of bounds": {func(p *ringPeer) {
				p.put(largeWrite(p.subject.MR.RKey(), p.subject.Addr(len(p.subject.Mem)-rc.MaxPayload+1)))
			}, iwarp.FaultTaggedBounds.Error()},
		} {
			n.run(t, name, r, func(t *testing.T, p *ringPeer) {
				p.pair()
				p.requireDelivery(p.put)
				c.scribble(p)
				assert.ErrorContains(t, p.awaitEnd(), c.cause)
				p.AwaitClose()
			})
		}
	})
}

func TestAnEndNeverBelievesItsOwnCountsInSharedMemory(t *testing.T) {
	eachRole(t, func(t *testing.T, r role) {
		newNeighbours(t).run(t, "scribbled", r, func(t *testing.T, p *ringPeer) {
			p.pair()
			p.word(r, writtenAt).Store(1 << 40)
			p.word(r, readAt).Store(1 << 41)
			p.requireDelivery(p.put)
			p.subject.Send(0, 4)
			p.subject.Success()
			assert.Equal(t, p.written, p.word(r, readAt).Load())
			assert.EqualValues(t, len(iwarp.NextFrame(p.ring(r))), p.word(r, writtenAt).Load())
		})
	})
}

func TestAPeerCannotTakePagesFromTheRings(t *testing.T) {
	eachRole(t, func(t *testing.T, r role) {
		newNeighbours(t).run(t, "paired", r, func(t *testing.T, p *ringPeer) {
			p.pair()
			assert.ErrorIs(t, unix.Ftruncate(p.fds[0], 0), unix.EPERM)
			assert.ErrorIs(t, unix.Ftruncate(p.fds[0], 1<<30), unix.EPERM)
			assert.ErrorIs(t, punch(p.fds[0]), unix.EPERM)
			assert.ErrorIs(t, unix.Madvise(p.segment, unix.MADV_REMOVE), unix.EPERM)
			p.requireDelivery(p.put)
		})
	})
}

// punch frees a segment's first page.
func punch(segment int) error {
	return unix.Fallocate(segment, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(os.Getpagesize()))
}

func TestAClientUsesNoRingsThatTheServerHasLeftUnsafe(t *testing.T) {
	n := newNeighbours(t)
	for name, spoil := range map[string]func(p *ringPeer){
		"unsealed": func(p *ringPeer) { assert.ErrorIs(p.T, unix.Ftruncate(p.fds[0], 0), unix.EPERM) },
		"punched": func(p *ringPeer) {
			require.NoError(p.T, punch(p.fds[0]))
			p.seal(p.fds[0], lastSeals)
		},
	} {
		n.run(t, name, asClient, func(t *testing.T, p *ringPeer) {
			p.fetchRings()
			spoil(p)
			p.sendStep(iwarp.RingSwitch)
			assert.ErrorIs(t, p.awaitEnd(), iwarp.FaultMalformed)
		})
	}
}

func TestAServerDeclinesWrongDescriptors(t *testing.T) {
	n := newNeighbours(t)
	newFile := func(p *ringPeer) int {
		fd := p.own(unix.Open(p.T.TempDir()+"/segment", unix.O_CREAT|unix.O_RDWR|unix.O_CLOEXEC, 0o600))
		require.NoError(p.T, unix.Ftruncate(fd, int64(shm.SegmentSize)))
		return fd
	}
	for name, spoil := range map[string]func(p *ringPeer){
		"no seals":           func(p *ringPeer) { p.fds[0] = p.newMemfd(shm.SegmentSize, 0) },
		"it can shrink":      func(p *ringPeer) { p.fds[0] = p.newMemfd(shm.SegmentSize, unix.F_SEAL_GROW) },
		"no more seals":      func(p *ringPeer) { p.seal(p.fds[0], unix.F_SEAL_SEAL) },
		"no more writers":    func(p *ringPeer) { p.seal(p.fds[0], unix.F_SEAL_FUTURE_WRITE) },
		"too small":          func(p *ringPeer) { p.fds[0] = p.newMemfd(shm.RingSize, sizeSeals) },
		"too large":          func(p *ringPeer) { p.fds[0] = p.newMemfd(2*shm.SegmentSize, sizeSeals) },
		"a hole":             func(p *ringPeer) { require.NoError(p.T, punch(p.fds[0])) },
		"a file":             func(p *ringPeer) { p.fds[0] = newFile(p) },
		"a socket":           func(p *ringPeer) { p.fds[0] = p.newDatagramSocket() },
		"an eventfd to ring": func(p *ringPeer) { p.fds[1] = p.own(unix.Eventfd(0, unix.EFD_CLOEXEC)) },
		"a file to watch":    func(p *ringPeer) { p.fds[2] = newFile(p) },
		"reversed":           func(p *ringPeer) { slices.Reverse(p.fds) },
		"none":               func(p *ringPeer) { p.fds = nil },
		"too few":            func(p *ringPeer) { p.fds = p.fds[:2] },
		"too many":           func(p *ringPeer) { p.fds = append(p.fds, p.fds[2]) },
		"a wrong secret":     func(p *ringPeer) { p.invitation.Secret[15]++ },
	} {
		n.run(t, name, asServer, func(t *testing.T, p *ringPeer) {
			p.makeRings()
			spoil(p)
			p.offer()
			assert.Equal(t, iwarp.RingDecline, p.Segment(iwarp.OpRingStep).RingStep().Kind)
			p.requireDelivery(p.Write)
		})
	}
}

func TestStrangersInTheMailboxDoNoHarm(t *testing.T) {
	newNeighbours(t).run(t, "ahead of the client", asServer, func(t *testing.T, p *ringPeer) {
		p.makeRings()
		decoys := []int{p.newMemfd(shm.SegmentSize, sizeSeals), p.newDoorbell(), p.newDoorbell()}
		p.post(nil)
		p.post(make([]byte, 4096))
		p.post(make([]byte, len(p.invitation.Secret)), decoys...)
		p.post(p.invitation.Name[:], decoys...)
		p.post([]byte{1}, slices.Repeat(decoys, 20)...)
		p.offer()
		p.awaitStep(iwarp.RingSwitch)
		p.sendStep(iwarp.RingSwitch)
		p.requireDelivery(p.put)
	})
}

func TestAClientDeclinesAnInvitationThatItCannotFollow(t *testing.T) {
	n := newNeighbours(t)
	for name, c := range map[string]struct {
		change func(invitation *iwarp.RingStep)
		want   provider.Carrier
	}{
		"another server": {func(i *iwarp.RingStep) { i.Server = i.Client }, provider.CarrierTCPRelayed},
		"another client": {func(i *iwarp.RingStep) { i.Client = i.Server }, provider.CarrierTCPRelayed},
		"no mailbox":     {func(*iwarp.RingStep) {}, provider.CarrierTCPIsolated},
	} {
		n.run(t, name, asClient, func(_ *testing.T, p *ringPeer) {
			invitation := p.newInvitation()
			c.change(&invitation)
			p.Write(p.stepFrame(invitation))
			p.awaitDecline(c.want)
			p.requireDelivery(p.Write)
		})
	}
}

func TestNewRingsHoldNothingButZeros(t *testing.T) {
	n := newNeighbours(t)
	for range 2 {
		n.run(t, "after other rings were used", asClient, func(t *testing.T, p *ringPeer) {
			p.fetchRings()
			assert.True(t, bytes.Equal(make([]byte, shm.SegmentSize), p.segment))
			p.seal(p.fds[0], lastSeals)
			p.sendStep(iwarp.RingSwitch)
			p.awaitStep(iwarp.RingSwitch)
			softtest.FillPattern(p.subject.Mem[:shm.RingSize/2])
			p.subject.Send(0, shm.RingSize/2)
			p.subject.Success()
		})
	}
}

func TestAStepOutOfOrderEndsOnlyItsConnection(t *testing.T) {
	const unknownKind = iwarp.RingLeave + 1
	n := newNeighbours(t)
	invited := func(p *ringPeer) { p.makeRings() }
	joined := (*ringPeer).prepareToSwitch
	declined := func(p *ringPeer) { p.decline(provider.CarrierTCPOff) }
	type kinds = []iwarp.RingStepKind
	all := kinds{0, iwarp.RingInvite, iwarp.RingOffer, iwarp.RingDecline, iwarp.RingSwitch, unknownKind}
	for _, c := range []struct {
		stage   string
		role    role
		reach   func(p *ringPeer)
		allowed kinds
	}{
		{"invited", asServer, invited, kinds{iwarp.RingOffer, iwarp.RingDecline}},
		{"joined", asServer, joined, kinds{iwarp.RingSwitch}},
		{"paired", asServer, (*ringPeer).pair, nil},
		{"new", asClient, func(*ringPeer) {}, kinds{iwarp.RingInvite, iwarp.RingDecline}},
		{"offered", asClient, (*ringPeer).fetchRings, kinds{iwarp.RingSwitch, iwarp.RingDecline}},
		{"paired", asClient, (*ringPeer).pair, nil},
		{"declined", asClient, declined, nil},
	} {
		for _, kind := range all {
			if slices.Contains(c.allowed, kind) {
				continue
			}
			n.run(t, fmt.Sprintf("%s %s, step %d", c.stage, c.role, kind), c.role, func(t *testing.T, p *ringPeer) {
				c.reach(p)
				frame := p.stepFrame(iwarp.RingStep{Kind: kind, Reason: uint8(provider.CarrierTCPOff)})
				if c.stage == "paired" {
					p.put(frame)
				} else {
					p.Write(frame)
				}
				assert.ErrorIs(t, p.awaitEnd(), iwarp.FaultOpcode)
			})
		}
	}
	n.run(t, "bytes behind a switch", asServer, func(t *testing.T, p *ringPeer) {
		joined(p)
		p.Write(append(p.stepFrame(iwarp.RingStep{Kind: iwarp.RingSwitch}), 0))
		assert.ErrorIs(t, p.awaitEnd(), iwarp.FaultMalformed)
	})
	for _, reason := range []provider.Carrier{provider.CarrierSharedMemory, provider.CarrierTCPAtLimit + 1} {
		n.run(t, "a reason that is none", asClient, func(t *testing.T, p *ringPeer) {
			p.decline(reason)
			assert.ErrorIs(t, p.awaitEnd(), iwarp.FaultMalformed)
		})
	}
}

// A server is back on TCP with the client's first byte there, which may be well ahead of the
// client's RingLeave. By then its next attempt may have failed for good.
func TestALateLeaveIsHarmless(t *testing.T) {
	newNeighbours(t).run(t, "after a lasting failure", asServer, func(_ *testing.T, p *ringPeer) {
		p.awaitStep(iwarp.RingInvite)
		p.sendStep(iwarp.RingOffer)
		p.awaitDecline(provider.CarrierTCPIsolated)
		p.sendStep(iwarp.RingLeave)
		p.requireDelivery(p.Write)
	})
}

func TestADeclineThatWaitsForRoomIsNotOvertaken(t *testing.T) {
	d := softtest.NewDevice(t)
	d.RC.Rings.BusyTransfers = 1
	d.RC.Rings.BusyTime = 0
	p := newRingPeer(t, softtest.NewEnd(t, d), asServer)
	p.makeRings()
	// This fills the socket, which the peer does not read for now.
	p.subject.Send(0, 1<<20)
	// Descriptors that the server has no room for look like a shortage, which passes.
	p.fds = slices.Repeat(p.fds, 3)
	p.offer()
	p.subject.AwaitCarrier(provider.CarrierTCPAtLimit)
	for range 20 {
		p.requireDelivery(p.Write)
	}
	segment := p.AnySegment()
	for segment.Opcode != iwarp.OpRingStep {
		segment = p.AnySegment()
	}
	assert.Equal(t, iwarp.RingDecline, segment.RingStep().Kind)
}

func TestPagesThatVanishDuringARingCopyFailOnlyTheirConnection(t *testing.T) {
	const size = rc.MaxPayload
	n := newNeighbours(t)
	// lose registers memory, and then takes away all but the first page. The result names the memory.
	lose := func(t *testing.T, p *ringPeer) provider.SGE {
		mem := p.subject.Mem[1<<20:][:size]
		region := softtest.Own(p.subject.PD.Register(mem, softtest.AllAccess))(t)
		rest := mem[os.Getpagesize():]
		require.NoError(t, unix.Mprotect(rest, unix.PROT_NONE))
		t.Cleanup(func() { assert.NoError(t, unix.Mprotect(rest, unix.PROT_READ|unix.PROT_WRITE)) })
		return provider.SGE{Addr: region.Addr(), Length: size, LKey: region.LKey()}
	}
	for name, touch := range map[string]func(p *ringPeer, lost provider.SGE){
		"this side's SEND": func(p *ringPeer, lost provider.SGE) {
			p.subject.Post(provider.SendWR{Opcode: provider.OpSend}, lost)
		},
		"the peer's WRITE": func(p *ringPeer, lost provider.SGE) { p.put(largeWrite(lost.LKey, lost.Addr)) },
		"the peer's READ": func(p *ringPeer, lost provider.SGE) {
			read := iwarp.ReadRequest{SourceSTag: lost.LKey, SourceOffset: lost.Addr, Size: size}
			p.put(p.frame(iwarp.OpReadRequest, read.Append(nil)))
		},
	} {
		n.run(t, name, asServer, func(t *testing.T, p *ringPeer) {
			p.pair()
			touch(p, lose(t, p))
			assert.ErrorIs(t, p.awaitEnd(), memory.ErrGone)
		})
	}
}

func TestAPeerThatStopsInTheMiddleOfAMessageInItsRingStalls(t *testing.T) {
	d := softtest.NewDevice(t)
	d.RC.Timeouts.Stall = 50 * time.Millisecond
	p := newRingPeer(t, softtest.NewEnd(t, d), asServer)
	p.pair()
	p.put(p.frame(iwarp.OpSend, []byte("unfinished"))[:25])
	assert.ErrorIs(t, p.awaitEnd(), unix.ETIMEDOUT)
}
