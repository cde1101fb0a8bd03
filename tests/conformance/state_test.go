package conformance

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	toInit = verbs.AttrState | verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrAccess
	toRTR  = verbs.AttrState | verbs.AttrPath | verbs.AttrPathMTU | verbs.AttrDestQP | verbs.AttrRecvPSN |
		verbs.AttrResponderResources | verbs.AttrMinRNRTimer
	toRTS = verbs.AttrState | verbs.AttrSendPSN | verbs.AttrACKTimeout | verbs.AttrRetryCount |
		verbs.AttrRNRRetryCount | verbs.AttrInitiatorDepth
)

func manualEnd(t testing.TB) *end {
	e := newEnd(t)
	e.qp = own(e.pd.NewQP(e.config)).in(t)
	return e
}

func (e *end) port() *verbs.PortInfo {
	port, err := e.device.Port(1)
	require.NoError(e.t, err)
	return &port
}

func (e *end) connectByHand(peer uint32) verbs.QPAttr {
	path, err := e.port().PathTo(testenv.Host())
	require.NoError(e.t, err)
	attr := verbs.QPAttr{
		Port: 1, Access: allRights, Path: path, PathMTU: 512, DestQP: peer, RecvPSN: 77, SendPSN: 77,
		ResponderResources: 2, InitiatorDepth: 2, MinRNRTimer: 12, ACKTimeout: 14, RetryCount: 2, RNRRetryCount: 5,
	}
	for _, mask := range []verbs.QPAttrMask{toInit, toRTR, toRTS} {
		attr.State++
		require.NoError(e.t, e.qp.Modify(attr, mask))
		require.Equal(e.t, attr.State, e.attr().State)
	}
	return attr
}

func TestConnectByHandResetAndAgain(t *testing.T) {
	testenv.Require(t, verbs.CapManualConnect)
	a, b := manualEnd(t), manualEnd(t)
	for range 2 {
		set := a.connectByHand(b.qp.Number())
		b.connectByHand(a.qp.Number())
		assert.Equal(t, set, a.attr())
		a.sendTo(b, "ping")
		b.sendTo(a, "pong")
		a.moveTo(verbs.StateReset)
		b.moveTo(verbs.StateReset)
	}
}

func TestASilentPeerExhaustsTheRetries(t *testing.T) {
	testenv.Require(t, verbs.CapManualConnect)
	a, silent := manualEnd(t), manualEnd(t)
	a.connectByHand(silent.qp.Number())
	a.post(verbs.SendWR{ID: 1}, verbs.SendWR{ID: 2})
	a.fails(1, verbs.StatusRetryExceeded)
	a.fails(2, verbs.StatusFlushed)
}

func TestAFailedTransitionIsExplained(t *testing.T) {
	skipOnDriver(t, "siw", "creates its QPs in INIT, and does not check the attributes of a step")
	e := manualEnd(t)
	err := e.qp.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState)
	assert.ErrorIs(t, err, syscall.EINVAL)
	assert.ErrorContains(t, err, "from RESET to RTS: there is no such step")
	init := verbs.QPAttr{State: verbs.StateInit, Port: 1}
	assert.ErrorContains(t, e.qp.Modify(init, verbs.AttrState|verbs.AttrPort), "from RESET to INIT: the mask lacks Access|PKeyIndex")
	assert.ErrorContains(t, e.qp.Modify(init, toInit|verbs.AttrSendPSN), "must not have SendPSN")
	require.NoError(t, e.qp.Modify(init, toInit))

	err = e.qp.Modify(verbs.QPAttr{State: verbs.StateRTR, PathMTU: 1024}, toRTR&^verbs.AttrPath)
	if e.device.Info().Capabilities.Has(verbs.CapManualConnect) {
		assert.ErrorContains(t, err, "from INIT to RTR: the mask lacks Path")
	} else {
		assert.ErrorIs(t, err, errors.ErrUnsupported)
	}
	assert.Equal(t, verbs.StateInit, e.attr().State)
}

func TestAttributesOutOfRange(t *testing.T) {
	e := manualEnd(t)
	requireLimit(t, e.qp.Modify(verbs.QPAttr{RetryCount: 8}, verbs.AttrRetryCount), "RetryCount", 7)
	requireLimit(t, e.qp.Modify(verbs.QPAttr{}, verbs.AttrPort), "Port", 1)
	assert.ErrorContains(t, e.qp.Modify(verbs.QPAttr{PathMTU: 1500}, verbs.AttrPathMTU), "256, 512")
}

func TestPostingTooEarlyNamesTheState(t *testing.T) {
	e := manualEnd(t)
	assert.ErrorContains(t, errOf(e.qp.PostSend(verbs.SendWR{})), "takes a send only from RTS on")
}
