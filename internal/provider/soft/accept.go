//go:build linux

package soft

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

// clientDepths gives the device's limit for a client too old to state its own.
func (h *handshake) clientDepths() (ird, ord uint8) {
	if !h.request.Enhanced {
		return maxReadDepth, maxReadDepth
	}
	return uint8(min(h.request.IRD, maxReadDepth)), uint8(min(h.request.ORD, maxReadDepth))
}

// reply chooses the client's opening message in a rejection too: Intel's NICs
// discard a reply that does not, before they look at its verdict.
func (h *handshake) reply(privateData []byte) iwarp.Handshake {
	request := &h.request
	reply := iwarp.Handshake{
		Reply: true, Revision: request.Revision, Enhanced: request.Enhanced, CRC: request.CRC || wantCRC(),
		Extension: min(request.Extension, iwarp.ExtensionVersion), PrivateData: privateData,
	}
	if request.PeerToPeer && reply.Extension == 0 {
		reply.PeerToPeer = true
		reply.RTRRead = request.RTRRead && !request.RTRWrite
		reply.RTRSend = request.RTRSend && !request.RTRWrite && !request.RTRRead
		reply.RTRWrite = !reply.RTRRead && !reply.RTRSend
	}
	return reply
}

func (i *id) Accept(param provider.ConnParam) error {
	return i.locked(func() error {
		switch {
		case i.state != requested:
			return invalid("the id is not an unanswered request")
		case !i.reliable():
			return i.acceptLookup(param)
		}
		q, err := i.prepare(&param)
		if err != nil {
			return err
		}
		i.carrier = q
		if err := i.accept(param); err != nil {
			i.stopAttempt()
			i.state = finished
			return err
		}
		return nil
	})
}

func (i *id) accept(param provider.ConnParam) error {
	var first [1]byte
	if n, errno := rawRecv(i.fd, first[:], unix.MSG_PEEK); n == 0 && !transient(errno) {
		return fmt.Errorf("the client has given up: %w", unix.ECONNRESET)
	}
	request, reply, t := &i.handshake.request, i.handshake.reply(param.PrivateData), termsOf(param)
	ird, ord := i.handshake.clientDepths()
	t.ird, t.ord, t.crc, t.soft = min(t.ird, ord), min(t.ord, ird), reply.CRC, reply.Extension != 0
	switch {
	case t.soft:
	case !request.PeerToPeer:
		t.silence = i.dev.timeouts.firstWord
	default:
		t.silence, t.skipRTR, t.ird = i.dev.timeouts.request, reply.RTRSend, max(t.ird, uint8(flag(reply.RTRRead)))
	}
	reply.IRD, reply.ORD = uint16(t.ird), uint16(t.ord)
	i.applyTOS()
	if err := sendHandshake(i.fd, &reply); err != nil {
		return fmt.Errorf("the client has given up: %w", err)
	}
	return i.establish(t, nil)
}

func (i *id) Reject(privateData []byte) error {
	return i.locked(func() error {
		limit := iwarp.MaxPrivateData
		if !i.reliable() {
			limit = datagram.MaxReplyData
		}
		if i.state != requested {
			return invalid("the id is not an unanswered request")
		}
		if err := checkPrivateData(privateData, limit); err != nil {
			return err
		}
		i.refuse(privateData)
		return nil
	})
}

func (i *id) refuse(privateData []byte) {
	if i.reliable() {
		reply := i.handshake.reply(privateData)
		reply.Reject, reply.IRD = true, uint16(flag(reply.PeerToPeer))
		_ = sendHandshake(i.fd, &reply) // A client that has left needs no answer.
	} else {
		i.answerLookup(datagram.Lookup{Outcome: datagram.Rejected, PrivateData: privateData})
	}
	i.stopAttempt()
	i.state = finished
}
