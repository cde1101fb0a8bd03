package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
)

// This file sends the messages that have device memory among their parts. Each such part needs an
// SGE of its own, and so does each run of bytes that are copied between them. A managed frame ends
// early when its SGEs run out. A raw message is one request, so the send checks that it will fit.

// checkDeviceMessage returns an error unless the connection can send parts, some of which have
// device bytes. The connection must have its device.
func (c *Conn) checkDeviceMessage(parts []Buffer) error {
	if err := c.checkDeviceParts(parts); err != nil {
		return err
	}
	name := c.device.Info.Name
	if c.managed && c.spec.SendSGE == 1 {
		return cannotCopy("%s cannot gather it behind a frame's header; WRITE it, or let the peer READ it", name)
	}
	if !c.managed && leastSGEs(parts) > c.spec.SendSGE {
		return cannotCopy("a raw message on %s has at most %d pieces, counting each device part and each run of "+
			"host parts; send fewer, or use a managed connection", name, c.spec.SendSGE)
	}
	return nil
}

// leastSGEs returns how many SGEs the parts need if all their host bytes are copied.
func leastSGEs(parts []Buffer) (count int) {
	followsCopy := false
	for i := range parts {
		if parts[i].Len() == 0 {
			continue
		}
		isCopy := !parts[i].hasDeviceBytes()
		if !isCopy || !followsCopy {
			count++
		}
		followsCopy = isCopy
	}
	return count
}

// framePlan says what each SGE of a frame is to have.
type framePlan struct {
	sges  [mostSGEs]plannedSGE
	count int
	// size is the frame's payload, which ends at end. copied is how much of it must be copied, and
	// unexpected is how much of that is for lack of a registration.
	size, copied, unexpected int
	end                      cursor
}

// plannedSGE is a piece that the device reads in place, or a run of pieces that are copied.
type plannedSGE struct {
	isCopy bool
	// A copy has only the span's Length, and takes its bytes from start on.
	span  queues.Span
	start cursor
}

// add gives the next piece an SGE, or joins it to the previous copy. It reports false if that would
// take more than limit SGEs.
func (p *framePlan) add(sge plannedSGE, limit int) bool {
	switch {
	case sge.isCopy && p.count > 0 && p.sges[p.count-1].isCopy:
		p.sges[p.count-1].span.Length += sge.span.Length
	case p.count == limit:
		return false
	default:
		p.sges[p.count] = sge
		p.count++
	}
	p.size += int(sge.span.Length)
	if sge.isCopy {
		p.copied += int(sge.span.Length)
	}
	return true
}

// planDeviceFrameLocked plans a frame of at most size bytes, and reports false if the frame must
// wait. Reactor only.
func (c *Conn) planDeviceFrameLocked(plan *framePlan, parts []Buffer, size int) bool {
	plan.end = c.outbox.next
	if c.managed {
		// The header lies in front of the first copy, which may stay empty.
		plan.add(plannedSGE{isCopy: true, start: plan.end}, c.spec.SendSGE)
	}
	hasSpareSGEs := c.managed || len(parts) <= c.spec.SendSGE
	for plan.size < size {
		next := plan.end
		piece := next.next(parts, size-plan.size)
		wantsInPlace := piece.hasDeviceBytes() || (hasSpareSGEs && piece.Len() > largestPacked)
		span, isRegistered := piece.asSource(c.device)
		isMissing := wantsInPlace && !isRegistered
		if isMissing && !c.mayCopyLocked(&piece) {
			return false
		}
		span.Length = uint32(piece.Len())
		if !plan.add(plannedSGE{isCopy: isMissing || !wantsInPlace, span: span, start: plan.end}, c.spec.SendSGE) {
			break
		}
		if isMissing {
			plan.unexpected += unexpectedIn(&piece)
		}
		plan.end = next
	}
	return true
}

// addDeviceFrameLocked adds a request for at most the next size bytes of parts. The result has no
// request if the frame must wait. Reactor only.
func (c *Conn) addDeviceFrameLocked(parts []Buffer, size int) frameRequest {
	var plan framePlan
	if !c.planDeviceFrameLocked(&plan, parts, size) {
		return frameRequest{}
	}
	request := frameRequest{leftOver: size - plan.size}
	headerSize := c.headerSize()
	if headerSize+plan.copied > 0 {
		request.staging = c.link.Buffer(c.device.Sends, plan.copied)
		if request.staging == nil {
			return frameRequest{}
		}
		request.header = headerIn(request.staging, headerSize)
	}

	request.wr = c.link.AddSend(provider.OpSend)
	// The next copy's SGE is to begin at from in the staging buffer, and its bytes at filled.
	from := bufpool.Headroom - headerSize
	filled := bufpool.Headroom
	for _, sge := range plan.sges[:plan.count] {
		if sge.isCopy {
			end := filled + int(sge.span.Length)
			sge.start.read(parts, request.staging.Mem[filled:end])
			sge.span = queues.SpanOf(request.staging, from, end-from)
			from = end
			filled = end
		}
		c.link.Gather(request.wr, sge.span)
	}
	c.link.KeepFromCPU(request.wr)
	c.outbox.next = plan.end
	c.countUnexpectedCopy(plan.unexpected)
	return request
}
