//go:build linux

package cm

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// clientDepths returns how many READs and atomics the client will serve, and issue, at once. A
// client that is too old to say gets the device's limit.
func (h *handshake) clientDepths() (ird, ord uint8) {
	if !h.request.Enhanced {
		return base.MaxReadDepth, base.MaxReadDepth
	}
	return uint8(min(h.request.IRD, base.MaxReadDepth)), uint8(min(h.request.ORD, base.MaxReadDepth))
}

// newReply returns the part of the reply that an acceptance and a rejection share. A client in
// MPA's peer-to-peer mode offers kinds of empty opening message (RTR), and the reply chooses one.
// Even a rejection must choose, because Intel's NICs discard a reply that does not, before they
// look at its verdict.
func (i *id) newReply(privateData []byte) iwarp.Handshake {
	request := &i.handshake.request
	reply := iwarp.Handshake{
		Reply:       true,
		Revision:    request.Revision,
		Enhanced:    request.Enhanced,
		CRC:         request.CRC || wantCRC(),
		Extension:   min(request.Extension, i.newestExtension()),
		PrivateData: privateData,
	}
	if request.PeerToPeer && reply.Extension == 0 {
		reply.PeerToPeer = true
		switch {
		case request.RTRWrite:
			reply.RTRWrite = true
		case request.RTRRead:
			reply.RTRRead = true
		case request.RTRSend:
			reply.RTRSend = true
		default:
			reply.RTRWrite = true
		}
	}
	return reply
}

// acceptHandshake accepts an RC request. If param is invalid, the request stays unanswered, and can
// still be accepted or rejected.
func (i *id) acceptHandshake(param provider.ConnParam) error {
	if err := i.prepareHandshake(&param); err != nil {
		return err
	}
	if err := i.sendAcceptance(param); err != nil {
		i.stopAttempt()
		i.state = finished
		return err
	}
	return nil
}

// sendAcceptance sends the reply, and establishes the connection.
func (i *id) sendAcceptance(param provider.ConnParam) error {
	if peerHasLeft(i.fd) {
		return fmt.Errorf("the client has given up: %w", unix.ECONNRESET)
	}
	reply := i.newReply(param.PrivateData)
	terms := i.serverTerms(param, &reply)
	reply.IRD, reply.ORD = uint16(terms.IRD), uint16(terms.ORD)
	i.applyTOS()
	if err := sendHandshake(i.fd, &reply); err != nil {
		return fmt.Errorf("the client has given up: %w", err)
	}
	return i.establish(terms, nil)
}

func peerHasLeft(fd int) bool {
	var firstByte [1]byte
	n, errno := sock.Recv(fd, firstByte[:], unix.MSG_PEEK)
	return n == 0 && !sock.Transient(errno)
}

// serverTerms settles the terms from this side's param, the client's request and the reply to it.
func (i *id) serverTerms(param provider.ConnParam, reply *iwarp.Handshake) rc.Terms {
	clientIRD, clientORD := i.handshake.clientDepths()
	terms := proposedTerms(param)
	terms.IRD = min(terms.IRD, clientORD)
	terms.ORD = min(terms.ORD, clientIRD)
	terms.CRC = reply.CRC
	terms.SoftPeer = reply.Extension != 0
	terms.Blocks = reply.Extension >= iwarp.ExtensionBlocks
	terms.Rings = i.agreedRings(reply)
	terms.IsServer = true
	switch {
	case terms.SoftPeer:
		// Either side may send first.
	case reply.PeerToPeer:
		// The client has promised an opening message, so the wait for it can be long.
		terms.SendDelay = i.manager.Timeouts.Request
		terms.SkipRTR = reply.RTRSend
		if reply.RTRRead {
			// The opening message is a READ, which this side must be able to serve.
			terms.IRD = max(terms.IRD, 1)
		}
	default:
		terms.SendDelay = i.manager.Timeouts.FirstFrame
	}
	return terms
}

func (i *id) rejectHandshake(privateData []byte) {
	reply := i.newReply(privateData)
	reply.Reject = true
	if reply.PeerToPeer {
		// The opening message that the reply chose may be a READ.
		reply.IRD = 1
	}
	_ = sendHandshake(i.fd, &reply) // A client that has left needs no answer.
}
