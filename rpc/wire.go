package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file is the wire format, which docs/rpc.md describes.

const (
	// MaxMeta is the most bytes in [Request.Meta].
	MaxMeta = math.MaxUint16
	// MaxOffer is the most parts in [Request.Offer].
	MaxOffer = 4096
	// MaxReplyParts is the most parts in [Call.ReplyParts]. The library adds two of its own.
	MaxReplyParts = qpactor.MaxParts - 2

	version    = 1
	helloMagic = "RRPC"
	helloSize  = 32
	headerSize = 8
	// largestPart keeps the sum of an offer's parts from overflowing.
	largestPart = math.MaxUint32
	// A message, or an offer, of more bytes is bulk.
	bulkSize = 64 << 10
	// longestFixedHead is the header of a request with its timeout and its time of sending.
	longestFixedHead = headerSize + 8 + 8
	// leastMessageLimit leaves a MaxMessageSize room for such a head and a few bytes.
	leastMessageLimit = 32
)

// role is which of a session's two connections one is.
type role uint8

const (
	roleMain role = iota
	roleBulk
	roles
)

// token is a client's random name for a session.
type token [16]byte

// hello is the private data of a connect request, of its acceptance, and of a rejection.
type hello struct {
	oldest, newest uint8
	role           role
	token          token
	// calls and bytes are the server's limits for one session.
	calls, bytes uint32
	features     features
}

// features is what a server takes beyond what every server of this version does. Unknown ones are ignored.
type features uint8

// takesSendTimes lets a request say when it was sent.
const takesSendTimes features = 1

func (h hello) encode() []byte {
	b := append([]byte(helloMagic), h.oldest, h.newest, byte(h.role), byte(h.features))
	b = append(b, h.token[:]...)
	b = binary.BigEndian.AppendUint32(b, h.calls)
	return binary.BigEndian.AppendUint32(b, h.bytes)
}

var errNotRPC = fmt.Errorf("%w: the peer does not speak package rpc's protocol; is that the right port?", qpactor.ErrProtocol)

func parseHello(b []byte) (hello, error) {
	if len(b) < helloSize || string(b[:len(helloMagic)]) != helloMagic {
		return hello{}, errNotRPC
	}
	h := hello{b[4], b[5], role(b[6]), token(b[8:24]), binary.BigEndian.Uint32(b[24:]), binary.BigEndian.Uint32(b[28:]), features(b[7])}
	switch {
	case h.oldest > version || h.newest < version:
		return hello{}, violation("the peer speaks versions %d to %d of rpc, and this side version %d; upgrade the older", h.oldest, h.newest, version)
	case h.role >= roles:
		return hello{}, violation("a connection of unknown role %d", h.role)
	}
	return h, nil
}

type kind uint8

const (
	kindRequest kind = 1 + iota
	kindCancel
	kindReply
	kindFailure
	// kindBusy refuses a request, unstarted.
	kindBusy
	// kindLeaving asks for no more requests. If it has an id, it refuses that one, unstarted.
	kindLeaving
	// kindGoodbye follows the last answer on a connection.
	kindGoodbye
)

type flags uint8

const (
	// These announce the optional fields of a request.
	hasTimeout flags = 1 << iota
	hasMeta
	hasOffer
	// notRun marks a failure that came before the handler.
	notRun
	// hasSendTime announces one more field of a request that has a timeout.
	hasSendTime
	// late marks the failure of such a request, once the deadline that the server worked out for it has passed.
	late
)

// frame is one message. The fields from timeout to offer are a request's.
type frame struct {
	kind         kind
	notRun, late bool
	method       Method
	code         Code
	id           uint32

	timeout time.Duration
	// sendTime is the age of the session at the client when the timeout began, or 0 if it is not told.
	sendTime time.Duration
	meta     []byte
	offer    []qpactor.Remote
	body     []byte
}

// cloneAnswer returns a copy that shares no memory with f.
func (f *frame) cloneAnswer() frame {
	return frame{kind: f.kind, notRun: f.notRun, late: f.late, code: f.code, id: f.id, body: append([]byte(nil), f.body...)}
}

// appendHead encodes all but the body.
func (f *frame) appendHead(b []byte) []byte {
	flagsAt := len(b) + 1
	b = binary.BigEndian.AppendUint16(append(b, byte(f.kind), 0), uint16(f.method)|uint16(f.code))
	b = binary.BigEndian.AppendUint32(b, f.id)
	var set flags
	if f.notRun {
		set |= notRun
	}
	if f.late {
		set |= late
	}
	if f.timeout > 0 {
		set, b = set|hasTimeout, binary.BigEndian.AppendUint64(b, uint64(f.timeout))
	}
	if f.sendTime > 0 {
		set, b = set|hasSendTime, binary.BigEndian.AppendUint64(b, uint64(f.sendTime))
	}
	if len(f.meta) > 0 {
		set, b = set|hasMeta, append(binary.BigEndian.AppendUint16(b, uint16(len(f.meta))), f.meta...)
	}
	if len(f.offer) > 0 {
		set, b = set|hasOffer, binary.BigEndian.AppendUint16(b, uint16(len(f.offer)))
		for _, part := range f.offer {
			b, _ = part.AppendBinary(b) // It never fails.
		}
	}
	b[flagsAt] = byte(set)
	return b
}

// requestSize is the most that a request's message can have.
func requestSize(r *Request) int {
	return longestFixedHead + 2 + len(r.Meta) + 2 + len(r.Offer)*qpactor.RemoteSize + len(r.Body)
}

var errShortRequest = violation("a request ends inside its head")

// parse leaves meta and body pointing into b.
func (f *frame) parse(b []byte) error {
	if len(b) < headerSize {
		return violation("a message of %d bytes is shorter than its header", len(b))
	}
	set, value := flags(b[1]), binary.BigEndian.Uint16(b[2:])
	*f = frame{kind: kind(b[0]), id: binary.BigEndian.Uint32(b[4:]), body: b[headerSize:len(b):len(b)]}
	switch {
	case f.kind == kindRequest && f.id != 0 && set&^(hasTimeout|hasSendTime|hasMeta|hasOffer) == 0:
		f.method = Method(value)
		return f.parseOptions(set)
	case f.kind == kindFailure && set&^(notRun|late) == 0:
		f.code, f.notRun, f.late = Code(value), set&notRun != 0, set&late != 0
		return nil
	case f.kind < kindCancel || f.kind > kindGoodbye || set != 0 || value != 0 || f.kind != kindReply && len(f.body) > 0:
		return violation("a message of %d bytes with the header %x", len(b), b[:headerSize])
	}
	return nil
}

func (f *frame) parseOptions(set flags) (err error) {
	if set&(hasTimeout|hasSendTime) == hasSendTime {
		return violation("a request with a time of sending and no timeout")
	}
	if set&hasTimeout != 0 {
		if f.timeout, err = f.takeDuration("timeout"); err != nil {
			return err
		}
	}
	if set&hasSendTime != 0 {
		if f.sendTime, err = f.takeDuration("time of sending"); err != nil {
			return err
		}
	}
	if set&hasMeta != 0 {
		if f.meta, err = f.takeList(1, MaxMeta); err != nil {
			return err
		}
	}
	if set&hasOffer != 0 {
		return f.parseOffer()
	}
	return nil
}

// takeDuration cuts a positive number of nanoseconds off the front of the body.
func (f *frame) takeDuration(name string) (time.Duration, error) {
	if len(f.body) < 8 {
		return 0, errShortRequest
	}
	d := time.Duration(binary.BigEndian.Uint64(f.body))
	if d <= 0 {
		return 0, violation("a request with a %s of %v", name, d)
	}
	f.body = f.body[8:]
	return d, nil
}

// takeList cuts a count, and that many items, off the front of the body.
func (f *frame) takeList(itemSize, most int) ([]byte, error) {
	if len(f.body) < 2 {
		return nil, errShortRequest
	}
	count := int(binary.BigEndian.Uint16(f.body))
	end := 2 + count*itemSize
	switch {
	case count == 0 || count > most:
		return nil, violation("a request has a list of %d items, and not from 1 to %d", count, most)
	case len(f.body) < end:
		return nil, errShortRequest
	}
	items := f.body[2:end:end]
	f.body = f.body[end:]
	return items, nil
}

func (f *frame) parseOffer() error {
	list, err := f.takeList(qpactor.RemoteSize, MaxOffer)
	if err != nil {
		return err
	}
	f.offer = make([]qpactor.Remote, len(list)/qpactor.RemoteSize)
	for i := range f.offer {
		err := f.offer[i].UnmarshalBinary(list[i*qpactor.RemoteSize:][:qpactor.RemoteSize])
		if err == nil && f.offer[i].Length > largestPart {
			err = errors.New("it is 4 GiB or more")
		}
		if err != nil {
			return violation("part %d of an offer: %w", i, err)
		}
	}
	return nil
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %w", qpactor.ErrProtocol, fmt.Errorf(format, args...))
}
