package conformance

import (
	"io"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.MainOnEachCarrier(m, memlockRole) }

const (
	allRights  = verbs.AccessLocalWrite | verbs.AccessRemoteWrite | verbs.AccessRemoteRead | verbs.AccessRemoteAtomic
	memorySize = 256 << 10
)

// made is a constructor's result; in checks it, and closes the object with the test.
type made[T io.Closer] struct {
	object T
	err    error
}

func own[T io.Closer](object T, err error) made[T] { return made[T]{object, err} }

func (m made[T]) in(t testing.TB) T {
	t.Helper()
	require.NoError(t, m.err)
	t.Cleanup(func() { assert.NoError(t, m.object.Close()) })
	return m.object
}

func errOf[T any](_ T, err error) error { return err }

func anyPort(addr netip.Addr) netip.AddrPort { return netip.AddrPortFrom(addr, 0) }

func isIWARP(t testing.TB) bool { return testenv.Device(t).Info().Transport == verbs.TransportIWARP }

// skipOnDriver is for a proven fault of a kernel driver; all else is skipped by capability.
func skipOnDriver(t testing.TB, driver, fault string) {
	t.Helper()
	if testenv.Device(t).Info().Name == driver+"0" {
		t.Skipf("%s %s", driver, fault)
	}
}

func pattern(size int, seed byte) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = seed + byte(i) + byte(i>>8)*7
	}
	return data
}

// end is one side of a connection, with everything that it needs.
type end struct {
	t       testing.TB
	device  *verbs.Device
	events  *cmevents.Channel
	id      *cmevents.ID
	pd      *verbs.PD
	channel *verbs.CompChannel
	cq      *verbs.CQ
	mr      *verbs.MR
	qp      *verbs.QP
	config  verbs.QPConfig
	param   cmevents.ConnParam
	polled  [1]verbs.Completion
}

func newEnd(t testing.TB) *end {
	t.Helper()
	e := &end{t: t, device: testenv.Device(t)}
	e.events = own(cmevents.NewChannel(testenv.Provider(t))).in(t)
	e.pd = own(e.device.NewPD()).in(t)
	e.channel = own(e.device.NewCompChannel()).in(t)
	e.cq = own(e.device.NewCQ(256, e.channel)).in(t)
	e.mr = own(e.pd.NewMR(memorySize, allRights)).in(t)
	e.config = verbs.QPConfig{SendCQ: e.cq, SignalAll: true, Limits: verbs.QPLimits{SendSGE: 3, RecvSGE: 3, Inline: 64}}
	return e
}

func (e *end) newID(space cmevents.PortSpace) *cmevents.ID {
	e.t.Helper()
	return own(e.events.NewID(space)).in(e.t)
}

func (e *end) newQP() {
	e.t.Helper()
	e.qp = own(e.id.NewQP(e.pd, e.config)).in(e.t)
}

func (e *end) nextEvent() cmevents.Event {
	e.t.Helper()
	event, err := e.events.Wait(testenv.Context(e.t))
	require.NoError(e.t, err)
	if event.Type == cmevents.EventConnectRequest {
		own(event.ID, nil).in(e.t)
	}
	return event
}

func (e *end) expect(want cmevents.EventType) cmevents.Event {
	e.t.Helper()
	event := e.nextEvent()
	require.Equal(e.t, want, event.Type, "%s", event)
	require.NoError(e.t, event.Err)
	return event
}

func (e *end) listen(space cmevents.PortSpace, host netip.Addr) *cmevents.ID {
	e.t.Helper()
	listener := e.newID(space)
	require.NoError(e.t, listener.Bind(anyPort(host)))
	require.NoError(e.t, listener.Listen(0))
	return listener
}

// resolve takes e.id, or a new RC id, as far as Connect.
func (e *end) resolve(to netip.AddrPort) {
	e.t.Helper()
	if e.id == nil {
		e.id = e.newID(cmevents.SpaceTCP)
	}
	require.NoError(e.t, e.id.ResolveAddr(netip.AddrPort{}, to, 0))
	require.Same(e.t, e.id, e.expect(cmevents.EventAddrResolved).ID)
	require.NoError(e.t, e.id.ResolveRoute(0))
	e.expect(cmevents.EventRouteResolved)
}

func (e *end) dial(to netip.AddrPort) {
	e.t.Helper()
	e.resolve(to)
	e.newQP()
	require.NoError(e.t, e.id.Connect(e.param))
}

func (e *end) takeRequest() cmevents.Event {
	e.t.Helper()
	request := e.expect(cmevents.EventConnectRequest)
	e.id = request.ID
	return request
}

// accept answers the request taken, and returns the client's event.
func (e *end) accept(client *end) cmevents.Event {
	e.t.Helper()
	e.newQP()
	require.NoError(e.t, e.id.Accept(e.param))
	established := client.expect(cmevents.EventEstablished)
	if e.id.Space() == cmevents.SpaceTCP {
		require.Same(e.t, e.id, e.expect(cmevents.EventEstablished).ID)
		e.awaitCarrier()
		client.awaitCarrier()
	}
	return established
}

// awaitCarrier makes sure that what follows tests the carrier of this run.
func (e *end) awaitCarrier() {
	e.t.Helper()
	want := testenv.Carrier()
	testenv.Eventually(e.t, func() bool { return e.qp.Carrier() == want }, "the QP never used %v", want)
}

func connect(client, server *end) {
	client.t.Helper()
	client.dial(server.listen(cmevents.SpaceTCP, testenv.Host()).LocalAddr())
	server.takeRequest()
	server.accept(client)
}

func connected(t testing.TB) (client, server *end) {
	t.Helper()
	client, server = newEnd(t), newEnd(t)
	connect(client, server)
	return client, server
}

func (e *end) span(offset, length int) []verbs.SGE { return []verbs.SGE{e.mr.SGE(offset, length)} }

func (e *end) bytes(offset, length int) []byte { return e.mr.Bytes()[offset:][:length] }

func (e *end) post(requests ...verbs.SendWR) {
	e.t.Helper()
	posted, err := e.qp.PostSend(requests...)
	require.NoError(e.t, err)
	require.Len(e.t, requests, posted)
}

func (e *end) postRecv(id uint64, sges []verbs.SGE) {
	e.t.Helper()
	require.NoError(e.t, errOf(e.qp.PostRecv(verbs.RecvWR{ID: id, SGEs: sges})))
}

func (e *end) completion() verbs.Completion {
	e.t.Helper()
	var one [1]verbs.Completion
	require.NoError(e.t, errOf(e.cq.Wait(testenv.Context(e.t), one[:])))
	return one[0]
}

// spin polls for one completion, and returns its error.
func (e *end) spin() error {
	for start := time.Now(); time.Since(start) < testenv.Timeout(); time.Sleep(time.Microsecond) {
		if n, err := e.cq.Poll(e.polled[:]); err != nil {
			return err
		} else if n == 1 {
			return e.polled[0].Err()
		}
	}
	return os.ErrDeadlineExceeded
}

func (e *end) succeeds(id uint64, opcode verbs.CompletionOpcode) verbs.Completion {
	e.t.Helper()
	c := e.completion()
	require.NoError(e.t, c.Err())
	require.Equal(e.t, id, c.ID)
	require.Equal(e.t, opcode, c.Opcode)
	require.Equal(e.t, e.qp.Number(), c.QPNumber)
	return c
}

func (e *end) fails(id uint64, statuses ...verbs.Status) {
	e.t.Helper()
	c := e.completion()
	require.Equal(e.t, id, c.ID)
	require.Contains(e.t, statuses, c.Status, "%v", c.Err())
	var failure *verbs.CompletionError
	require.ErrorAs(e.t, c.Err(), &failure)
	require.Equal(e.t, e.qp.Number(), failure.QPNumber)
}

func (e *end) hasNoCompletion() {
	e.t.Helper()
	var one [1]verbs.Completion
	n, err := e.cq.Poll(one[:])
	require.NoError(e.t, err)
	require.Zero(e.t, n, "%+v", one[0])
}

func (e *end) attr() verbs.QPAttr {
	e.t.Helper()
	attr, err := e.qp.Query()
	require.NoError(e.t, err)
	return attr
}

func (e *end) moveTo(state verbs.QPState) {
	e.t.Helper()
	require.NoError(e.t, e.qp.Modify(verbs.QPAttr{State: state}, verbs.AttrState))
}

// sendTo passes one checked message.
func (e *end) sendTo(peer *end, text string) {
	e.t.Helper()
	peer.postRecv(901, peer.span(0, 64))
	e.post(verbs.SendWR{ID: 900, Inline: []byte(text)})
	e.succeeds(900, verbs.CompletedSend)
	require.Equal(e.t, text, string(peer.bytes(0, int(peer.succeeds(901, verbs.CompletedRecv).Length))))
}

func awaitAsync(t testing.TB, queue *verbs.AsyncQueue, want verbs.AsyncType) verbs.AsyncEvent {
	t.Helper()
	ctx := testenv.Context(t)
	for {
		event, err := queue.Wait(ctx)
		require.NoError(t, err, "waiting for %q", want)
		if event.Type == want {
			return event
		}
	}
}

func requireLimit(t testing.TB, err error, field string, limit int) {
	t.Helper()
	var beyond *verbs.LimitError
	require.ErrorAs(t, err, &beyond)
	require.Contains(t, beyond.Field, field)
	require.EqualValues(t, limit, beyond.Limit)
}
