//go:build linux

package rc

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
)

// This file moves a stream to shared rings, and back. The steps are frames of the stream itself,
// and traffic goes on between them:
//
//  1. The server opens a mailbox, and invites the client.
//  2. The client makes the rings, sends them to the mailbox, and offers them.
//  3. The server joins the rings, and switches its writes to them. The client then does the same.
//  4. When the stream falls idle, the server goes back to writing to TCP, and the client follows.
//     Each frees the rings once it has read all that the other left in them.

type pairingStage uint8

const (
	// unpairable streams stay on TCP.
	unpairable pairingStage = iota
	unpaired
	// preparing means that a goroutine is making this side's slow calls.
	preparing
	// invited is the server's stage, and offered is the client's, while the peer has the next step.
	invited
	offered
	// paired means that this side has begun to switch, and has not freed the rings yet.
	paired
)

// pairing is a stream's progress towards rings, and back.
type pairing struct {
	stage   pairingStage
	traffic trafficMeter
	// due is the step to send before any more frames, or nil.
	due *iwarp.RingStep
	// switchUnsent is set until this side's RingSwitch has wholly left, and switchUnread until the
	// peer's has come.
	switchUnsent, switchUnread bool
	// hasSlot means that the stream counts against the device's limit.
	hasSlot bool
	// mailbox is set while the stage is invited, and server while it is offered or paired.
	mailbox *shm.Mailbox
	server  *ringServer
	// notBefore delays the next invitation after a shortage.
	notBefore time.Time
	idleAlarm engine.Alarm
}

// beginPairing sets the pairing's first stage, when the stream connects.
func (s *stream) beginPairing() {
	switch {
	case !s.terms.Ends.SameHost():
		s.qp.setCarrier(provider.CarrierTCPRemote)
	case s.terms.Rings == RingsNever:
		s.qp.setCarrier(provider.CarrierTCPOff)
	default:
		s.qp.setCarrier(provider.CarrierTCPUntilBusy)
		s.pairing.stage = unpaired
		s.pairing.traffic.restart(time.Now())
		if s.terms.IsServer && s.terms.Rings == RingsAlways {
			s.invite()
		}
	}
}

// advancePairing takes the steps that depend on the traffic and the socket.
func (s *stream) advancePairing() {
	p := &s.pairing
	switch p.stage {
	case unpaired:
		// An invitation would replace a step that is still due, and the client may need that one.
		mayInvite := s.terms.IsServer && p.due == nil
		if mayInvite && p.traffic.transfers >= s.qp.service.Rings.BusyTransfers {
			s.inviteIfBusy()
		}
	case paired:
		if s.socket.inEnds && s.socket.out != nil {
			s.leaveRings()
		}
		if !s.socket.usesRings() && !p.switchUnsent && !p.switchUnread {
			s.unpair(provider.CarrierTCPUntilBusy)
		}
	default:
	}
}

func (s *stream) inviteIfBusy() {
	p := &s.pairing
	now := time.Now()
	isBusy := now.Sub(p.traffic.since) <= s.qp.service.Rings.BusyTime
	p.traffic.restart(now)
	if (isBusy || s.terms.Rings == RingsAlways) && now.After(p.notBefore) {
		s.invite()
	}
}

func (s *stream) invite() {
	if !s.takeSlot() {
		return
	}
	prepare(s, shm.NewMailbox, func(mailbox *shm.Mailbox) {
		s.pairing.stage = invited
		s.pairing.mailbox = mailbox
		s.pairing.due = &iwarp.RingStep{
			Kind:   iwarp.RingInvite,
			Name:   mailbox.Address.Name,
			Secret: mailbox.Address.Secret,
			Server: s.terms.Ends.Local,
			Client: s.terms.Ends.Remote,
		}
	})
}

// handleRingStep acts on the peer's step, and fails if that is out of order.
func (s *stream) handleRingStep(step iwarp.RingStep) error {
	// The read that brought this step may also have emptied the last pairing's ring.
	if s.pairing.stage == paired {
		s.advancePairing()
	}
	stage := s.pairing.stage
	awaitsInvitation := stage == unpaired && !s.terms.IsServer
	switch {
	case step.Kind == iwarp.RingInvite && awaitsInvitation:
		s.offer(step)
	case step.Kind == iwarp.RingOffer && stage == invited:
		s.join()
	case step.Kind == iwarp.RingDecline && (awaitsInvitation || stage == invited || stage == offered):
		reason := provider.Carrier(step.Reason)
		if reason < provider.CarrierTCPOff || reason > provider.CarrierTCPAtLimit {
			return iwarp.FaultMalformed
		}
		s.unpair(reason)
	case step.Kind == iwarp.RingSwitch && (stage == offered || s.pairing.switchUnread):
		return s.switchReads()
	case step.Kind == iwarp.RingLeave && s.terms.Rings != RingsNever:
		// Earlier bytes may have ended that pairing long ago, so this step suits any stage.
	default:
		return iwarp.FaultOpcode
	}
	return nil
}

// offer answers an invitation, which a relay would have passed on from another TCP connection.
func (s *stream) offer(invitation iwarp.RingStep) {
	ends := s.terms.Ends
	if invitation.Server != withoutZone(ends.Remote) || invitation.Client != withoutZone(ends.Local) {
		s.decline(provider.CarrierTCPRelayed)
		return
	}
	if !s.takeSlot() {
		return
	}
	address := shm.Address{Name: invitation.Name, Secret: invitation.Secret}
	create := func() (*shm.Rings, error) { return shm.Create(address) }
	prepare(s, create, func(rings *shm.Rings) {
		if s.adopt(rings) {
			s.pairing.stage = offered
			s.pairing.due = &iwarp.RingStep{Kind: iwarp.RingOffer}
		}
	})
}

func withoutZone(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().WithZone("").Unmap(), addr.Port())
}

func (s *stream) join() {
	mailbox := s.pairing.mailbox
	s.pairing.mailbox = nil
	receive := func() (*shm.Rings, error) {
		defer mailbox.Close()
		return mailbox.Join()
	}
	prepare(s, receive, func(rings *shm.Rings) {
		if s.adopt(rings) {
			s.pairing.switchUnread = true
			s.announceSwitch()
		}
	})
}

// prepare runs create on a goroutine of its own, and then gives its result to use, under the QP's
// Mutex. If create fails, the stream declines instead.
func prepare[T slotHolder](s *stream, create func() (T, error), use func(T)) {
	s.pairing.stage = preparing
	go func() {
		result, err := create()
		isUsed := s.finishPreparing(err, func() { use(result) })
		switch {
		case isUsed:
		case err == nil:
			s.qp.service.closeAndFreeSlot(result)
		default:
			s.qp.service.freeRingSlot()
		}
	}()
}

// finishPreparing reports false if the stream has closed meanwhile, which leaves its slot to the
// caller.
func (s *stream) finishPreparing(err error, use func()) bool {
	s.qp.Mutex.Lock()
	defer s.qp.Mutex.Unlock()
	if !s.open() {
		return false
	}
	switch {
	case err == nil:
		use()
	case shm.IsShortage(err):
		s.decline(provider.CarrierTCPAtLimit)
	default:
		s.decline(provider.CarrierTCPIsolated)
	}
	s.qp.Advance()
	return true
}

// adopt has the engines serve rings. If they cannot, it closes the rings and declines.
func (s *stream) adopt(rings *shm.Rings) (ok bool) {
	server, err := serveRings(s, rings)
	if err != nil {
		rings.Close()
		s.decline(provider.CarrierTCPAtLimit)
		return false
	}
	s.pairing.server = server
	return true
}

func (s *stream) announceSwitch() {
	s.pairing.stage = paired
	s.pairing.due = &iwarp.RingStep{Kind: iwarp.RingSwitch}
	s.pairing.switchUnsent = true
}

// switchWrites is called once this side's RingSwitch has wholly left.
func (s *stream) switchWrites() {
	s.pairing.switchUnsent = false
	s.socket.out = s.pairing.server.rings
	s.segmentSize = ringPayload
}

// switchReads acts on the peer's RingSwitch.
func (s *stream) switchReads() error {
	p := &s.pairing
	if p.stage == offered {
		if err := p.server.rings.Confirm(); err != nil {
			return fmt.Errorf("%w: %w", iwarp.FaultMalformed, err)
		}
		s.announceSwitch()
	}
	p.switchUnread = false
	s.socket.in = p.server.rings
	s.qp.setCarrier(provider.CarrierSharedMemory)
	if s.terms.IsServer && s.terms.Rings == RingsWhileBusy {
		s.leaveWhenIdle()
	}
	return nil
}

func (s *stream) leaveWhenIdle() {
	limits := &s.qp.service.Rings
	s.pairing.traffic.restart(time.Now())
	s.pairing.idleAlarm.Set(limits.IdleTime, &s.qp.Mutex, func() {
		if s.pairing.traffic.transfers >= limits.IdleTransfers || s.socket.out == nil {
			s.leaveWhenIdle()
			return
		}
		s.leaveRings()
		s.qp.Advance()
	})
}

// leaveRings sends this side's later bytes by TCP. That may happen in the middle of a frame.
func (s *stream) leaveRings() {
	s.socket.out = nil
	s.blocked = false
	s.pairing.due = &iwarp.RingStep{Kind: iwarp.RingLeave}
}

// takeSlot counts the stream against the device's limit, or else declines and reports false.
func (s *stream) takeSlot() bool {
	s.pairing.hasSlot = s.qp.service.takeRingSlot()
	if s.pairing.hasSlot {
		return true
	}
	// A server that stays at its limit need not say so again.
	if s.terms.IsServer && s.qp.Carrier() == provider.CarrierTCPAtLimit {
		s.unpair(provider.CarrierTCPAtLimit)
	} else {
		s.decline(provider.CarrierTCPAtLimit)
	}
	return false
}

func (s *stream) decline(reason provider.Carrier) {
	s.unpair(reason)
	s.pairing.due = &iwarp.RingStep{Kind: iwarp.RingDecline, Reason: uint8(reason)}
}

// unpair leaves the stream on TCP for that reason. The server tries again unless the reason lasts.
func (s *stream) unpair(reason provider.Carrier) {
	p := &s.pairing
	s.freePairing()
	s.segmentSize = maxPayload
	now := time.Now()
	p.traffic.restart(now)
	switch reason {
	case provider.CarrierTCPUntilBusy:
		p.stage = unpaired
	case provider.CarrierTCPAtLimit:
		p.stage = unpaired
		p.notBefore = now.Add(s.qp.service.Rings.BusyTime)
	default:
		p.stage = unpairable
	}
	s.qp.setCarrier(reason)
}

// freePairing frees all that the pairing holds.
func (s *stream) freePairing() {
	p := &s.pairing
	p.idleAlarm.Stop()
	s.socket.in = nil
	s.socket.out = nil
	s.socket.inEnds = false
	service := s.qp.service
	switch {
	case p.server != nil:
		go service.closeAndFreeSlot(p.server.stop())
		p.server = nil
	case p.mailbox != nil:
		go service.closeAndFreeSlot(p.mailbox)
		p.mailbox = nil
	case p.hasSlot:
		service.freeRingSlot()
	}
	p.hasSlot = false
}

// endPairing is for a stream that closes. A goroutine that is preparing frees the slot itself.
func (s *stream) endPairing() {
	if s.pairing.stage != preparing {
		s.freePairing()
	}
}
