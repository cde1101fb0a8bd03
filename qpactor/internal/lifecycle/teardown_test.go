package lifecycle_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

var (
	noQP     = lifecycle.QP{}
	roce     = lifecycle.QP{Exists: true, DisconnectsOutOfBand: true}
	rawRoCE  = lifecycle.QP{Exists: true, DisconnectsOutOfBand: true, Raw: true}
	iwarp    = lifecycle.QP{Exists: true, IsTheConnection: true}
	embedded = lifecycle.QP{Exists: true, IsTheConnection: true, BuffersInProcess: true}
)

// cmAt returns a CM that has come to a state by the usual way.
func cmAt(state lifecycle.State) *lifecycle.CM {
	var cm lifecycle.CM
	if state > lifecycle.Connecting {
		cm.Advance(lifecycle.Connecting)
	}
	cm.Advance(state)
	return &cm
}

func TestStaleNewsDoesNotMoveTheCM(t *testing.T) {
	for _, test := range []struct {
		from, to lifecycle.State
		moves    bool
	}{
		{lifecycle.Preparing, lifecycle.Connecting, true},
		{lifecycle.Preparing, lifecycle.Established, false},
		{lifecycle.Preparing, lifecycle.Failed, true},
		{lifecycle.Requested, lifecycle.Connecting, true},
		{lifecycle.Requested, lifecycle.Disconnected, false},
		{lifecycle.Requested, lifecycle.Failed, false},
		{lifecycle.Connecting, lifecycle.Established, true},
		{lifecycle.Established, lifecycle.Established, false},
		{lifecycle.Disconnected, lifecycle.Established, false},
	} {
		cm := cmAt(test.from)
		assert.Equal(t, test.moves, cm.Advance(test.to), "from %d to %d", test.from, test.to)
		assert.Equal(t, test.moves, cm.State() != test.from)
	}
}

func TestHowEachKindOfConnectionEnds(t *testing.T) {
	graceful := []event{opens, endsWell, stops(nil)}
	failed := []event{opens, stops(errFailure)}
	neverOpened := []event{stops(errFailure)}
	type plan = lifecycle.DisconnectPlan
	for name, test := range map[string]struct {
		qp       lifecycle.QP
		state    lifecycle.State
		events   []event
		plan     plan
		keepsQP  bool
		disposal lifecycle.Disposal
	}{
		"an unanswered request is rejected": {
			qp: noQP, state: lifecycle.Requested, events: neverOpened,
			plan: plan{Reject: true}, disposal: lifecycle.CloseID,
		},
		"a managed close on RoCE": {
			qp: roce, state: lifecycle.Established, events: graceful,
			plan: plan{FlushQP: true, TellPeer: true, Then: lifecycle.ForPeerCM}, disposal: lifecycle.LingerID,
		},
		"a raw close on RoCE keeps its QP, to acknowledge again": {
			qp: rawRoCE, state: lifecycle.Established, events: graceful,
			plan: plan{TellPeer: true, Then: lifecycle.ForOneRepeat}, keepsQP: true, disposal: lifecycle.LingerID,
		},
		"a failure on RoCE does not wait": {
			qp: rawRoCE, state: lifecycle.Established, events: failed,
			plan: plan{Diagnose: true, FlushQP: true, TellPeer: true}, disposal: lifecycle.LingerID,
		},
		"a stop with no cause waits for the CM to give one": {
			qp: roce, state: lifecycle.Established, events: []event{opens, stops(nil)},
			plan:     plan{Diagnose: true, FlushQP: true, TellPeer: true, Then: lifecycle.ForPeerCM},
			disposal: lifecycle.LingerID,
		},
		"a peer's disconnect is answered": {
			qp: roce, state: lifecycle.Disconnected, events: []event{opens, stops(nil)},
			plan: plan{Diagnose: true, FlushQP: true, TellPeer: true}, disposal: lifecycle.CloseID,
		},
		"an abandoned dial on RoCE": {
			qp: roce, state: lifecycle.Connecting, events: neverOpened,
			plan: plan{FlushQP: true}, disposal: lifecycle.LingerID,
		},
		"a close on iWARP": {
			qp: iwarp, state: lifecycle.Established, events: graceful,
			plan: plan{TellPeer: true, Then: lifecycle.ForPeerCM}, disposal: lifecycle.CloseID,
		},
		"a failure on iWARP only drops the connection": {
			qp: iwarp, state: lifecycle.Established, events: failed,
			plan: plan{Diagnose: true, FlushQP: true}, disposal: lifecycle.CloseID,
		},
		"an abandoned dial on iWARP does not hold up OnClose": {
			qp: iwarp, state: lifecycle.Connecting, events: neverOpened,
			plan: plan{FlushQP: true}, disposal: lifecycle.CloseIDInBackground,
		},
		"a close on the embedded provider waits for its last bytes": {
			qp: embedded, state: lifecycle.Established, events: graceful,
			plan: plan{TellPeer: true, Then: lifecycle.ForLastBytes}, disposal: lifecycle.CloseID,
		},
	} {
		t.Run(name, func(t *testing.T) {
			cm, life := cmAt(test.state), lifeAfter(test.events...)
			require.Equal(t, lifecycle.BeginDisconnect, cm.NextAction(life, test.qp))
			assert.Equal(t, test.plan, cm.PlanDisconnect(life, test.qp))
			assert.Equal(t, lifecycle.KeepWaiting, cm.NextAction(life, test.qp), "the plan's calls are out")
			assert.Equal(t, test.keepsQP, cm.TakeKeptQP())
			assert.False(t, cm.TakeKeptQP())
			assert.Equal(t, test.disposal, cm.DisposalOfID(test.qp))
		})
	}
}

func TestAConnectionThatDataOpenedWaitsForEstablished(t *testing.T) {
	cm, life := cmAt(lifecycle.Connecting), lifeAfter(opens, stops(errFailure))
	assert.Equal(t, lifecycle.AwaitEstablished, cm.NextAction(life, roce))
	assert.Equal(t, lifecycle.KeepWaiting, cm.NextAction(life, roce))
	cm.Advance(lifecycle.Established)
	assert.Equal(t, lifecycle.BeginDisconnect, cm.NextAction(life, roce))

	cm, life = cmAt(lifecycle.Connecting), lifeAfter(opens, stops(errFailure))
	assert.Equal(t, lifecycle.BeginDisconnect, cm.NextAction(life, iwarp))
}

func TestOnlyARawConnectionWaitsForAcksThatADisconnectOvertook(t *testing.T) {
	unacknowledged := func(qp lifecycle.QP) lifecycle.QP {
		qp.Unacknowledged = true
		return qp
	}
	peerLeaves := func() (*lifecycle.CM, *lifecycle.Life) {
		cm, life := cmAt(lifecycle.Established), lifeAfter(opens)
		cm.NoteDisconnected(life)
		life.Stop(nil)
		return cm, life
	}
	for _, qp := range []lifecycle.QP{rawRoCE, unacknowledged(roce), unacknowledged(iwarp)} {
		cm, life := peerLeaves()
		assert.Equal(t, lifecycle.BeginDisconnect, cm.NextAction(life, qp), "%+v", qp)
	}

	waiting := unacknowledged(rawRoCE)
	for name, end := range map[string]func(*lifecycle.Life) lifecycle.QP{
		"the acknowledgement": func(*lifecycle.Life) lifecycle.QP { return rawRoCE },
		"an abort":            func(l *lifecycle.Life) lifecycle.QP { aborts(l); return waiting },
		"a failure":           func(l *lifecycle.Life) lifecycle.QP { l.Stop(errFailure); return waiting },
	} {
		cm, life := peerLeaves()
		require.Equal(t, lifecycle.AwaitAcks, cm.NextAction(life, waiting))
		require.Equal(t, lifecycle.KeepWaiting, cm.NextAction(life, waiting))
		assert.Equal(t, lifecycle.BeginDisconnect, cm.NextAction(life, end(life)), "%s ends the wait", name)
	}
}

func TestTheWaitForDisconnectedEndsWithTheEventOrAnAbort(t *testing.T) {
	waiting := []event{opens, endsWell, stops(nil), enters(lifecycle.AwaitingDisconnect)}
	cm, life := cmAt(lifecycle.Established), lifeAfter(waiting...)
	assert.Equal(t, lifecycle.KeepWaiting, cm.NextAction(life, roce))
	cm.NoteDisconnected(life)
	assert.Equal(t, lifecycle.Destroy, cm.NextAction(life, roce))
	assert.False(t, cm.PeerLeft(), "the event only answers this side's disconnect")

	cm, life = cmAt(lifecycle.Established), lifeAfter(append(waiting, aborts)...)
	assert.Equal(t, lifecycle.Destroy, cm.NextAction(life, roce))
}

func TestWhatALingeringIDWaitsFor(t *testing.T) {
	for name, test := range map[string]struct {
		atDisconnect, atLinger lifecycle.State
		deviceIsGone, tellPeer bool
		wait                   lifecycle.Wait
	}{
		"an unanswered request":    {lifecycle.Connecting, lifecycle.Connecting, false, false, lifecycle.ForHandshake},
		"an acceptance came since": {lifecycle.Connecting, lifecycle.Established, false, true, lifecycle.ForRepeats},
		"an unanswered disconnect": {lifecycle.Established, lifecycle.Established, false, false, lifecycle.ForRepeats},
		"the answer came since":    {lifecycle.Established, lifecycle.Disconnected, false, false, lifecycle.NoWait},
		"the device has gone":      {lifecycle.Established, lifecycle.Established, true, false, lifecycle.NoWait},
	} {
		t.Run(name, func(t *testing.T) {
			cm := cmAt(test.atDisconnect)
			cm.PlanDisconnect(lifeAfter(stops(errFailure)), roce)
			cm.Advance(test.atLinger)
			plan := cm.PlanLinger(test.deviceIsGone)
			assert.Equal(t, test.wait, plan.Wait)
			assert.Equal(t, test.tellPeer, plan.TellPeer)
		})
	}
}

func TestAShutdownWaitsForARepeatOnlyAfterARawClose(t *testing.T) {
	waitAfter := func(qp lifecycle.QP, events ...event) lifecycle.Wait {
		cm := cmAt(lifecycle.Established)
		cm.PlanDisconnect(lifeAfter(events...), qp)
		return cm.PlanLinger(false).InShutdown
	}
	assert.Equal(t, lifecycle.ForOneRepeat, waitAfter(rawRoCE, opens, endsWell, stops(nil)))
	assert.Equal(t, lifecycle.ForPeerCM, waitAfter(rawRoCE, opens, stops(errFailure)))
	assert.Equal(t, lifecycle.ForPeerCM, waitAfter(roce, opens, endsWell, stops(nil)))
}
