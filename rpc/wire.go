package rpc

import (
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file encodes and parses messages. wire_hello.go does the same for the handshake,
// wire_offer.go for an offer's descriptors, and wire_rails.go for the lists that rails need.
//
// A message is a header, then the optional fields of a request, and then the body. The header has a
// kind (1 byte), flags (1), a method or a code (2), and an id (4). Everything before the body is
// called the head. Integers are big-endian.

const (
	// MaxMeta is the most bytes in [Request.Meta].
	MaxMeta = math.MaxUint16
	// MaxOffer is the most parts in [Request.Offer].
	MaxOffer = 4096
	// MaxReplyParts is the most parts in [Call.ReplyParts]. The library adds two parts of its own
	// to each message.
	MaxReplyParts = qpactor.MaxParts - 2
	// MaxNotice is the most bytes in a notice of [Session.Notify].
	MaxNotice = 64 << 10
	// MaxCredential is the most bytes that ClientConfig.Credential may return.
	MaxCredential = 64 << 10
	// MaxRails is the highest ClientConfig.Rails.
	MaxRails = 16
)

const (
	headerSize = 8
	// durationSize is the size of a timeout or a send time, which are in nanoseconds.
	durationSize = 8
	// countSize is the size of the count in front of the metadata, and in front of the offer.
	countSize = 2
	// numberSize is the size of a connection's number, and of a device's.
	numberSize = 4
	// maxPartSize bounds each part of an offer, so that the sum of their lengths cannot overflow.
	maxPartSize = math.MaxUint32
	// minMessageLimit is the least Conn.MaxMessageSize. It leaves room for a header, a timeout, a
	// send time and a few bytes of body.
	minMessageLimit = 32
)

// kind says what a message is.
type kind uint8

const (
	kindRequest kind = 1 + iota
	// kindCancel says that the caller has given up. The request still gets its answer.
	kindCancel
	kindReply
	kindFailure
	// kindBusy refuses a request, which has not started.
	kindBusy
	// kindLeaving asks for no more requests. If it has an id, it also refuses that request, which
	// has not started.
	kindLeaving
	// kindGoodbye follows the last answer on a connection.
	kindGoodbye

	// The next kinds need featureSessions.

	// kindCredential is a client's first message to a server that asks for one.
	kindCredential
	// kindAdmitted accepts the credential.
	kindAdmitted
	// kindEnd refuses the credential or ends the session, with a code and a text.
	kindEnd
	// kindNotice has a notice, whose id counts from 1.
	kindNotice
	// kindNoticed says that the client has handled the notices up to the id.
	kindNoticed
	// kindRecall is a cancel that also asks for kindOfferFree.
	kindRecall
	// kindOfferFree says that the server is done with an offer, though its answer is still due.
	kindOfferFree

	// The remaining kinds need featureRails.

	// kindAddresses asks for the server's addresses, and lists them in the answer.
	kindAddresses
	// kindConns lists the client's connections. It has ended all others, up to the id.
	kindConns
	// kindLost asks the client to end the connection with that number.
	kindLost
	// kindQuery asks for kindBusy if the request, whose connection has ended, never arrived.
	kindQuery
	// kindKeys opens a request's offer on more devices.
	kindKeys
	// kindProbe asks for a kindEcho with its id, which shows that all before it has arrived.
	kindProbe
	kindEcho
)

// needs returns the feature without which a session has no message of this kind.
func (k kind) needs() features {
	switch {
	case k >= kindAddresses:
		return featureRails
	case k >= kindCredential:
		return featureSessions
	default:
		return 0
	}
}

type flags uint8

const (
	// flagTimeout, flagMeta and flagOffer announce optional fields of a request.
	flagTimeout flags = 1 << iota
	flagMeta
	flagOffer
	// flagNotRun marks a failure that came before the handler ran.
	flagNotRun
	// flagSendTime announces a send time, in a request that has a timeout.
	flagSendTime
	// flagLate marks a failure that came after the deadline that the server worked out from the
	// request's send time. The client uses it to notice a wrong estimate: see checkLateness.
	flagLate
	// flagKeys takes the place of flagOffer in a session with rails.
	flagKeys

	requestFlags = flagTimeout | flagSendTime | flagMeta | flagOffer | flagKeys
	failureFlags = flagNotRun | flagLate
)

// frame is one message, decoded.
type frame struct {
	kind kind
	// Only a failure has notRun, late and code, and only a request has method.
	notRun, late bool
	method       Method
	code         Code
	id           uint32

	// Only a request has timeout, sendTime, meta and offer. A zero value is left off the wire.
	timeout time.Duration
	// sendTime is when the timeout began, counted from the client's epoch. See clock.go.
	sendTime time.Duration
	meta     []byte
	offer    []qpactor.Remote
	// keys is the offer in a session with rails, in a request or a kindKeys.
	keys []keySet
	body []byte
}

// cloneAnswer returns a copy of an answer that shares no memory with f.
func (f *frame) cloneAnswer() frame {
	body := append([]byte(nil), f.body...)
	return frame{kind: f.kind, notRun: f.notRun, late: f.late, code: f.code, id: f.id, body: body}
}

// appendHead encodes everything but the body.
func (f *frame) appendHead(b []byte) []byte {
	// The flags are filled in at the end.
	b = append(b, byte(f.kind), 0)
	flagsAt := len(b) - 1
	// The method and the code share a field. No frame has both.
	b = binary.BigEndian.AppendUint16(b, uint16(f.method)|uint16(f.code))
	b = binary.BigEndian.AppendUint32(b, f.id)
	var set flags
	if f.notRun {
		set |= flagNotRun
	}
	if f.late {
		set |= flagLate
	}
	if f.timeout > 0 {
		set |= flagTimeout
		b = binary.BigEndian.AppendUint64(b, uint64(f.timeout))
	}
	if f.sendTime > 0 {
		set |= flagSendTime
		b = binary.BigEndian.AppendUint64(b, uint64(f.sendTime))
	}
	if len(f.meta) > 0 {
		set |= flagMeta
		b = binary.BigEndian.AppendUint16(b, uint16(len(f.meta)))
		b = append(b, f.meta...)
	}
	if len(f.offer) > 0 {
		set |= flagOffer
		b = appendParts(b, f.offer)
	}
	if len(f.keys) > 0 {
		set |= flagKeys
		b = appendKeySets(b, f.keys)
	}
	b[flagsAt] = byte(set)
	return b
}

// requestSize returns an upper bound for the size of a request's message, given the client's
// ClientConfig.Rails.
func requestSize(r *Request, rails int) int {
	const fixed = headerSize + 2*durationSize + 2*countSize
	offer := len(r.Offer) * qpactor.RemoteSize
	if rails > 1 && offer > 0 {
		offer = rails * (numberSize + countSize + offer)
	}
	return fixed + len(r.Meta) + offer + len(r.Body)
}

var errShortRequest = violation("a request ends inside its head")

// parse decodes a message into f, whose meta and body then point into b.
func (f *frame) parse(b []byte) error {
	if len(b) < headerSize {
		return violation("a message of %d bytes is shorter than its header", len(b))
	}
	set := flags(b[1])
	methodOrCode := binary.BigEndian.Uint16(b[2:])
	*f = frame{kind: kind(b[0]), id: binary.BigEndian.Uint32(b[4:]), body: b[headerSize:len(b):len(b)]}
	switch f.kind {
	case kindRequest:
		if f.id != 0 && set&^requestFlags == 0 {
			f.method = Method(methodOrCode)
			return f.parseOptions(set)
		}
	case kindKeys:
		if set == flagKeys && methodOrCode == 0 {
			return f.parseKeySets()
		}
	case kindFailure, kindEnd:
		if set&^failureFlags == 0 {
			f.code = Code(methodOrCode)
			f.notRun = set&flagNotRun != 0
			f.late = set&flagLate != 0
			return nil
		}
	case kindReply, kindCredential, kindNotice, kindAddresses, kindConns:
		if set == 0 && methodOrCode == 0 {
			return nil
		}
	case kindCancel, kindBusy, kindLeaving, kindGoodbye, kindAdmitted, kindNoticed, kindRecall, kindOfferFree,
		kindLost, kindQuery, kindProbe, kindEcho:
		if set == 0 && methodOrCode == 0 && len(f.body) == 0 {
			return nil
		}
	}
	return violation("a message of %d bytes with the header %x", len(b), b[:headerSize])
}

// parseOptions takes the optional fields that a request's flags announce off the front of its body.
func (f *frame) parseOptions(set flags) (err error) {
	if set&flagSendTime != 0 && set&flagTimeout == 0 {
		return violation("a request with a time of sending and no timeout")
	}
	if set&flagTimeout != 0 {
		f.timeout, err = f.takeDuration("timeout")
		if err != nil {
			return err
		}
	}
	if set&flagSendTime != 0 {
		f.sendTime, err = f.takeDuration("time of sending")
		if err != nil {
			return err
		}
	}
	if set&flagMeta != 0 {
		f.meta, err = f.takeList(1, MaxMeta)
		if err != nil {
			return err
		}
	}
	switch set & (flagOffer | flagKeys) {
	case 0:
	case flagOffer:
		f.offer, err = f.takeParts()
	case flagKeys:
		err = f.parseKeySets()
	default:
		err = violation("a request with an offer in both its forms")
	}
	return err
}

// takeDuration takes a positive number of nanoseconds off the front of the body.
func (f *frame) takeDuration(name string) (time.Duration, error) {
	if len(f.body) < durationSize {
		return 0, errShortRequest
	}
	d := time.Duration(binary.BigEndian.Uint64(f.body))
	if d <= 0 {
		return 0, violation("a request with a %s of %v", name, d)
	}
	f.body = f.body[durationSize:]
	return d, nil
}

// takeList takes a count, and that many items, off the front of the body. It returns the items.
func (f *frame) takeList(itemSize, maxCount int) ([]byte, error) {
	if len(f.body) < countSize {
		return nil, errShortRequest
	}
	count := int(binary.BigEndian.Uint16(f.body))
	end := countSize + count*itemSize
	switch {
	case count == 0 || count > maxCount:
		return nil, violation("a request has a list of %d items, and not from 1 to %d", count, maxCount)
	case len(f.body) < end:
		return nil, errShortRequest
	}
	items := f.body[countSize:end:end]
	f.body = f.body[end:]
	return items, nil
}

func errUnagreed(k kind) error {
	return violation("a message of kind %d, which the hellos did not agree on", k)
}

// violation returns an error for a peer that has broken the protocol. It matches
// qpactor.ErrProtocol.
func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %w", qpactor.ErrProtocol, fmt.Errorf(format, args...))
}
