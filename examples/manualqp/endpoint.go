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

// The work request ids.
const (
	sendID = iota
	recvID
)

// endpoint is a QP and all that it needs. The MR holds the message to send, then the one received.
type endpoint struct {
	port    port
	local   params
	cq      *verbs.CQ
	mr      *verbs.MR
	qp      *verbs.QP
	objects []io.Closer
}

// newEndpoint uses the port that has addr, or else the first InfiniBand port.
func newEndpoint(ports []port, addr netip.Addr) (*endpoint, error) {
	addr = addr.Unmap()
	i := slices.IndexFunc(ports, func(p port) bool { return slices.Contains(p.Addrs, addr) })
	if i < 0 {
		i = slices.IndexFunc(ports, func(p port) bool { return p.LinkLayer == verbs.LinkInfiniBand })
	}
	if i < 0 {
		return nil, fmt.Errorf("no RoCE port has the address %s; %s has %v", addr, ports[0].device, ports[0].Addrs)
	}
	e := &endpoint{port: ports[i]}
	if err := e.create(); err != nil {
		return nil, errors.Join(err, e.close())
	}
	e.local = params{
		Format: formatV1, QP: e.qp.Number(), PSN: rand.Uint32N(1 << 24),
		MTU: uint16(e.port.ActiveMTU), LID: e.port.LID, GID: addr.As16(),
	}
	return e, nil
}

func (e *endpoint) create() error {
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
	if e.cq, err = e.port.device.NewCQ(2, channel); err != nil {
		return err
	}
	e.objects = append(e.objects, e.cq)
	if e.mr, err = pd.NewMR(2*maxMessage, verbs.AccessLocalWrite); err != nil {
		return err
	}
	e.objects = append(e.objects, e.mr)
	if e.qp, err = pd.NewQP(verbs.QPConfig{SendCQ: e.cq, SignalAll: true}); err != nil {
		return err
	}
	e.objects = append(e.objects, e.qp)
	return nil
}

func (e *endpoint) close() (err error) {
	for _, object := range slices.Backward(e.objects) {
		err = errors.Join(err, object.Close())
	}
	return err
}

// connect takes the QP from RESET to RTS, and posts its receive.
func (e *endpoint) connect(peer params) (err error) {
	attr := verbs.QPAttr{
		Port: e.port.Number, Path: verbs.AHAttr{Port: e.port.Number, DestLID: peer.LID},
		PathMTU: int(min(e.local.MTU, peer.MTU)), DestQP: peer.QP, RecvPSN: peer.PSN, SendPSN: e.local.PSN,
		MinRNRTimer: 12, ACKTimeout: 16, RetryCount: 6, RNRRetryCount: 7,
	}
	if e.port.LinkLayer == verbs.LinkEthernet {
		if attr.Path, err = e.port.PathTo(peer.GID.Addr()); err != nil {
			return err
		}
	}
	for _, step := range []struct {
		state verbs.QPState
		mask  verbs.QPAttrMask
	}{
		{verbs.StateInit, verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrAccess},
		{verbs.StateRTR, verbs.AttrPath | verbs.AttrPathMTU | verbs.AttrDestQP | verbs.AttrRecvPSN |
			verbs.AttrResponderResources | verbs.AttrMinRNRTimer},
		{verbs.StateRTS, verbs.AttrSendPSN | verbs.AttrACKTimeout | verbs.AttrRetryCount |
			verbs.AttrRNRRetryCount | verbs.AttrInitiatorDepth},
	} {
		attr.State = step.state
		if err := e.qp.Modify(attr, verbs.AttrState|step.mask); err != nil {
			return err
		}
		fmt.Println(e.qp, "is in", step.state)
	}
	_, err = e.qp.PostRecv(verbs.RecvWR{ID: recvID, SGEs: []verbs.SGE{e.mr.SGE(maxMessage, maxMessage)}})
	return err
}

// exchange sends a message, and returns the peer's.
func (e *endpoint) exchange(ctx context.Context, message string) (received string, err error) {
	length := copy(e.mr.Bytes()[:maxMessage], message)
	if _, err := e.qp.PostSend(verbs.SendWR{ID: sendID, SGEs: []verbs.SGE{e.mr.SGE(0, length)}}); err != nil {
		return "", err
	}
	var completions [1]verbs.Completion
	sent := false
	for range 2 {
		if _, err = e.cq.Wait(ctx, completions[:]); err == nil {
			err = completions[0].Err()
		}
		switch c := completions[0]; {
		case err != nil:
			return "", e.diagnose(err, sent)
		case c.ID == sendID:
			sent = true
		default:
			received = string(e.mr.Bytes()[maxMessage:][:c.Length])
		}
	}
	return received, nil
}

// diagnose adds the QP's state and, if no completion came, the likely cause.
func (e *endpoint) diagnose(err error, sent bool) error {
	attr, queryErr := e.qp.Query()
	if queryErr != nil {
		return errors.Join(err, queryErr)
	}
	switch {
	case !errors.Is(err, context.DeadlineExceeded):
	case sent:
		err = errors.New("no completion for the receive: the peer acknowledged our message, so the path works, " +
			"but it has not sent its own, or has the wrong PSN for it")
	default:
		err = errors.New("no completion for the send: the peer has no receive posted, its QP is not in RTR, " +
			"or packets are lost on the way (RoCEv2 needs UDP port 4791 open)")
	}
	return fmt.Errorf("%w\n%s is in %s, connected to QP %d at %s", err, e.qp, attr.State, attr.DestQP, attr.Path)
}
