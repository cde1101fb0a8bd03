//go:build linux

package cm

import (
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

const (
	// crcVariable is the environment variable that, set to 1, has this side ask for a CRC on every
	// frame.
	crcVariable = "RDMALOOP_SOFT_CRC"
	// deviceDepth is the value with which a ConnParam asks for the device's largest READ depth.
	deviceDepth = 0xff
	// usualFrameSize is room for a request or a reply that has little private data.
	usualFrameSize = 96
)

// These tell a parser of handshakes or lookups which of the two messages to expect.
const (
	expectRequest = false
	expectReply   = true
)

// handshake is an RC id's exchange of an MPA request and reply.
type handshake struct {
	deadline engine.Alarm
	// received holds what has arrived of the peer's frame.
	received []byte
	// request is the client's frame, whichever side this is.
	request iwarp.Handshake

	// Only a client uses the remaining fields.

	// param is what Connect was given.
	param provider.ConnParam
	// sent is when the request left. It is zero until then.
	sent time.Time
}

func wantCRC() bool { return os.Getenv(crcVariable) == "1" }

// read takes what has arrived of the peer's request or reply, and reports whether that is now
// whole. It never reads past the frame, because the bytes behind it belong to the stream.
func (h *handshake) read(fd int, isReply bool) (frame iwarp.Handshake, whole bool, err error) {
	for {
		frame, missing, err := iwarp.ParseHandshake(h.received, isReply)
		if missing == 0 {
			return frame, err == nil, err
		}
		have := len(h.received)
		h.received = slices.Grow(h.received, max(missing, usualFrameSize-have))
		n, errno := sock.Recv(fd, h.received[have:have+missing], 0)
		h.received = h.received[:have+n]
		switch {
		case sock.Transient(errno):
			return frame, false, nil
		case errno != 0:
			return frame, false, errno
		case n == 0:
			return frame, false, io.EOF
		}
	}
}

// sendHandshake sends frame with one write, since a new socket has room for any handshake.
func sendHandshake(fd int, frame *iwarp.Handshake) error {
	var room [usualFrameSize]byte
	data := frame.Append(room[:0])
	n, errno := sock.Send(fd, data, unix.MSG_EOR)
	if errno != 0 {
		return errno
	}
	if n < len(data) {
		return unix.ENOBUFS
	}
	return nil
}

// isHangUp reports whether a socket's error means that the peer has closed it.
func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

// prepareHandshake checks param, replaces deviceDepth in it by the real limit, and chooses the QP
// that the id will connect.
func (i *id) prepareHandshake(param *provider.ConnParam) error {
	for _, depth := range []*uint8{&param.ResponderResources, &param.InitiatorDepth} {
		if *depth == deviceDepth {
			*depth = base.MaxReadDepth
		}
		if err := errs.Within("a READ depth", int(*depth), 0, base.MaxReadDepth, base.DeviceName); err != nil {
			return err
		}
	}
	if err := checkPrivateData(param.PrivateData, iwarp.MaxPrivateData); err != nil {
		return err
	}
	rings, err := rc.RingPolicyFromEnvironment()
	if err != nil {
		return err
	}
	i.rings = rings
	q, err := i.qpToConnect(param.QP)
	if err != nil {
		return err
	}
	i.streamQP = q
	return nil
}

func (i *id) ends() rc.Ends { return rc.Ends{Local: i.route.Local, Remote: i.route.Remote} }

// newestExtension returns the newest version of the extensions that this side will agree on.
func (i *id) newestExtension() uint8 {
	if i.rings != rc.RingsNever && i.ends().SameHost() {
		return iwarp.ExtensionRings
	}
	return iwarp.ExtensionBlocks
}

// agreedRings returns this side's policy for rings, if both sides can have them.
func (i *id) agreedRings(reply *iwarp.Handshake) rc.RingPolicy {
	if reply.Extension != iwarp.ExtensionRings {
		return rc.RingsNever
	}
	return i.rings
}

// proposedTerms returns the terms that this side asks for, before the peer has had its say.
func proposedTerms(param provider.ConnParam) rc.Terms {
	return rc.Terms{
		IRD:        param.ResponderResources,
		ORD:        param.InitiatorDepth,
		Retries:    param.RetryCount,
		RNRRetries: param.RNRRetryCount,
	}
}

// establish hands the socket to the QP, and reports the connection. privateData is from the
// server's reply. A server passes nil, because its connect request has reported the client's data.
func (i *id) establish(terms rc.Terms, privateData []byte) error {
	i.pump.Forget(i.fd)
	terms.Ends = i.ends()
	connection := rc.Connection{
		Owner:      i,
		FD:         i.fd,
		Terms:      terms,
		Path:       i.pathTo(i.route.Remote.Addr()),
		ACKTimeout: i.ackTimeout,
	}
	event := provider.Event{Type: provider.EventEstablished, Conn: eventParam(terms.IRD, terms.ORD, privateData)}
	if err := i.streamQP.Connect(connection, func() { i.report(event) }); err != nil {
		return err
	}
	i.state = connected
	// The QP owns the socket, so stopAttempt must not close it.
	i.fd = sock.None
	i.stopAttempt()
	return nil
}

// eventParam returns the parameters that an event reports, with the depths in this side's view.
// iWARP carries no retry counts, so they are given as unlimited, which is what TCP amounts to.
func eventParam(ird, ord uint8, privateData []byte) provider.ConnParam {
	return provider.ConnParam{
		PrivateData:        privateData,
		ResponderResources: ird,
		InitiatorDepth:     ord,
		RetryCount:         rc.UnlimitedRetries,
		RNRRetryCount:      rc.UnlimitedRetries,
	}
}
