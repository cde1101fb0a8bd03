package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/rdmaloop/rdmaloop/verbs"
)

const maxMessage = 4096

// The MR holds the message to send, followed by the message that is received.
const (
	sendOffset = 0
	recvOffset = maxMessage
	mrSize     = 2 * maxMessage
)

// The ids of the work requests. There are only these two.
const (
	sendID = iota
	recvID
	workRequests
)

// The attributes that each change of an RC QP's state requires.
const (
	initAttrs = verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrAccess
	rtrAttrs  = verbs.AttrPath | verbs.AttrPathMTU | verbs.AttrDestQP | verbs.AttrRecvPSN |
		verbs.AttrResponderResources | verbs.AttrMinRNRTimer
	rtsAttrs = verbs.AttrSendPSN | verbs.AttrACKTimeout | verbs.AttrRetryCount |
		verbs.AttrRNRRetryCount | verbs.AttrInitiatorDepth
)

// endpoint is a QP, with the other verbs objects that it needs.
type endpoint struct {
	port  port
	local params
	cq    *verbs.CQ
	mr    *verbs.MR
	qp    *verbs.QP
	// objects lists all that must be closed, in the order in which it was created.
	objects []io.Closer
}

// newEndpoint creates a QP, in the RESET state, on the port that suits the local address addr.
func newEndpoint(ports []port, addr netip.Addr) (*endpoint, error) {
	addr = addr.Unmap()
	p, err := pickPort(ports, addr)
	if err != nil {
		return nil, err
	}
	e := &endpoint{port: p}
	if err := e.createObjects(); err != nil {
		return nil, errors.Join(err, e.close())
	}
	e.local = params{
		Format:   formatV1,
		QPNumber: e.qp.Number(),
		PSN:      rand.Uint32N(1 << 24), // A packet sequence number has 24 bits.
		MTU:      uint16(p.ActiveMTU),
		LID:      p.LID,
		GID:      addr.As16(),
	}
	return e, nil
}

func (e *endpoint) createObjects() error {
	pd, err := e.port.device.NewPD()
	if err != nil {
		return err
	}
	e.objects = append(e.objects, pd)

	channel, err := e.port.device.NewCompChannel()
	if err != nil {
		return err
	}
	e.objects = append(e.objects, channel)

	e.cq, err = e.port.device.NewCQ(workRequests, channel)
	if err != nil {
		return err
	}
	e.objects = append(e.objects, e.cq)

	e.mr, err = pd.NewMR(mrSize, verbs.AccessLocalWrite)
	if err != nil {
		return err
	}
	e.objects = append(e.objects, e.mr)

	e.qp, err = pd.NewQP(verbs.QPConfig{SendCQ: e.cq, SignalAll: true})
	if err != nil {
		return err
	}
	e.objects = append(e.objects, e.qp)
	return nil
}

// close closes the newest object first, because it may be using the older ones.
func (e *endpoint) close() error {
	var err error
	for _, object := range slices.Backward(e.objects) {
		err = errors.Join(err, object.Close())
	}
	return err
}

// connect takes the QP from RESET to RTS, and posts its receive.
func (e *endpoint) connect(peer params) error {
	path, err := e.pathTo(peer)
	if err != nil {
		return err
	}
	attr := verbs.QPAttr{
		Port:          e.port.Number,
		Path:          path,
		PathMTU:       int(min(e.local.MTU, peer.MTU)),
		DestQP:        peer.QPNumber,
		RecvPSN:       peer.PSN,
		SendPSN:       e.local.PSN,
		MinRNRTimer:   12, // This code stands for 0.64 ms.
		ACKTimeout:    16, // This is an exponent: 4.096 µs × 2¹⁶, or about 268 ms.
		RetryCount:    6,
		RNRRetryCount: 7, // This value means for ever.
	}
	if err := e.moveTo(verbs.StateInit, attr, initAttrs); err != nil {
		return err
	}
	if err := e.moveTo(verbs.StateRTR, attr, rtrAttrs); err != nil {
		return err
	}
	if err := e.moveTo(verbs.StateRTS, attr, rtsAttrs); err != nil {
		return err
	}
	receive := verbs.RecvWR{ID: recvID, SGEs: []verbs.SGE{e.mr.SGE(recvOffset, maxMessage)}}
	_, err = e.qp.PostRecv(receive)
	return err
}

func (e *endpoint) pathTo(peer params) (verbs.AHAttr, error) {
	if e.port.LinkLayer == verbs.LinkEthernet {
		return e.port.PathTo(peer.GID.Addr())
	}
	return verbs.AHAttr{Port: e.port.Number, DestLID: peer.LID}, nil
}

// moveTo changes the QP's state, and sets the fields of attr that mask names.
func (e *endpoint) moveTo(state verbs.QPState, attr verbs.QPAttr, mask verbs.QPAttrMask) error {
	attr.State = state
	if err := e.qp.Modify(attr, verbs.AttrState|mask); err != nil {
		return err
	}
	fmt.Println(e.qp, "is in", state)
	return nil
}

// exchange sends a message, and returns the peer's.
func (e *endpoint) exchange(ctx context.Context, message string) (received string, err error) {
	length := copy(e.mr.Bytes()[sendOffset:sendOffset+maxMessage], message)
	send := verbs.SendWR{ID: sendID, SGEs: []verbs.SGE{e.mr.SGE(sendOffset, length)}}
	if _, err := e.qp.PostSend(send); err != nil {
		return "", err
	}
	// The send and the receive may complete in either order.
	sent := false
	for range workRequests {
		completion, err := e.awaitCompletion(ctx)
		if err != nil {
			return "", e.diagnose(err, sent)
		}
		if completion.ID == sendID {
			sent = true
		} else {
			received = string(e.mr.Bytes()[recvOffset : recvOffset+completion.Length])
		}
	}
	return received, nil
}

// awaitCompletion waits for the next completion, and returns an error if its work request failed.
func (e *endpoint) awaitCompletion(ctx context.Context) (verbs.Completion, error) {
	completions := make([]verbs.Completion, 1)
	if _, err := e.cq.Wait(ctx, completions); err != nil {
		return verbs.Completion{}, err
	}
	return completions[0], completions[0].Err()
}

// diagnose adds the QP's state to the error of an exchange. It replaces a timeout with the likely
// cause, which depends on whether the send had completed.
func (e *endpoint) diagnose(err error, sent bool) error {
	attr, queryErr := e.qp.Query()
	if queryErr != nil {
		return errors.Join(err, queryErr)
	}
	timedOut := errors.Is(err, context.DeadlineExceeded)
	if timedOut && sent {
		err = errors.New("no completion for the receive: the peer acknowledged our message, so the path works, " +
			"but it has not sent its own, or has the wrong PSN for it")
	} else if timedOut {
		err = errors.New("no completion for the send: the peer has no receive posted, its QP is not in RTR, " +
			"or packets are lost on the way (RoCEv2 needs UDP port 4791 open)")
	}
	return fmt.Errorf("%w\n%s is in %s, connected to QP %d at %s", err, e.qp, attr.State, attr.DestQP, attr.Path)
}
