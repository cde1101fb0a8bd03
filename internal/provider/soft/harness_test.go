//go:build linux

package soft

import (
	"io"
	"net/netip"
	"os"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	patience  = 20 * time.Second
	allAccess = provider.AccessLocalWrite | remoteAccess
	depth     = 256
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func generous() provider.ConnParam {
	return provider.ConnParam{ResponderResources: 4, InitiatorDepth: 4, RetryCount: 7, RNRRetryCount: 7}
}

// testDevice is a device of the test's own, which must leave nothing behind.
func testDevice(t testing.TB) *device {
	count := func() int {
		fds, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(fds)
	}
	// Go's poller takes its descriptors on first use, and keeps them.
	epoll, err := sys.NewEpoll()
	require.NoError(t, err)
	require.NoError(t, epoll.Close())
	d, before := newDevice(), count()
	t.Cleanup(func() {
		assert.LessOrEqual(t, count(), before, "open descriptors")
		assert.Zero(t, d.heldBytes.Load())
	})
	return d
}

// own closes a new object when the test ends.
func own[T io.Closer](object T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, object.Close()) })
		return object
	}
}

// end is one side of a conversation, with a CQ for both directions and one region.
type end struct {
	t       testing.TB
	dev     *device
	events  provider.EventChannel
	channel provider.CompChannel
	cq      provider.CQ
	pd      provider.PD
	srq     provider.SRQ
	mem     []byte
	mr      provider.MR
	id      provider.ID
	qp      provider.QP
	batch   provider.Batch
}

func newEnd(t testing.TB, d *device) *end {
	e := &end{t: t, dev: d}
	var err error
	e.mem, err = sys.Map(16 << 20)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, sys.Unmap(e.mem)) })
	e.events, e.channel, e.pd = own(d.NewEventChannel())(t), own(d.NewCompChannel())(t), own(d.NewPD())(t)
	e.cq, e.mr = own(d.NewCQ(1<<16, e.channel))(t), own(e.pd.Register(e.mem, allAccess))(t)
	return e
}

func awaitReadable(t testing.TB, fd int, deadline time.Time) {
	t.Helper()
	require.True(t, time.Now().Before(deadline), "timed out")
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(time.Until(deadline).Milliseconds())+1)
}

func (e *end) event(want provider.EventType) provider.Event {
	e.t.Helper()
	for deadline := time.Now().Add(patience); ; awaitReadable(e.t, e.events.FD(), deadline) {
		event, ok, err := e.events.Next()
		require.NoError(e.t, err)
		if ok {
			require.Equal(e.t, want, event.Type, "status %d, cause %v", event.Status, event.Cause)
			return event
		}
	}
}

func (e *end) noEvent() {
	e.t.Helper()
	event, ok, err := e.events.Next()
	require.NoError(e.t, err)
	require.False(e.t, ok, "%+v", event)
}

// completion waits as a reactor does.
func (e *end) completion(want provider.Status) provider.Completion {
	e.t.Helper()
	var into [1]provider.Completion
	for deadline := time.Now().Add(patience); ; awaitReadable(e.t, e.channel.FD(), deadline) {
		for more := true; more; {
			_, more, _ = e.channel.Next()
		}
		require.NoError(e.t, e.cq.Arm())
		n, err := e.cq.Poll(into[:])
		require.NoError(e.t, err)
		if n == 1 {
			require.Equal(e.t, want, into[0].Status, "request %d", into[0].ID)
			return into[0]
		}
	}
}

func (e *end) success() provider.Completion {
	e.t.Helper()
	return e.completion(provider.StatusSuccess)
}

func (e *end) addr(offset int) uint64 { return uint64(uintptr(unsafe.Pointer(&e.mem[offset]))) }

func (e *end) sge(offset, size int) provider.SGE {
	return provider.SGE{Addr: e.addr(offset), Length: uint32(size), LKey: e.mr.LKey()}
}

func (e *end) submit(list provider.List) error {
	e.batch.Lists = append(e.batch.Lists, list)
	e.dev.Post(&e.batch)
	defer e.batch.Reset()
	return e.batch.Lists[0].Err
}

func (e *end) tryPost(wr provider.SendWR, sges ...provider.SGE) error {
	wr.Count = uint32(len(sges))
	e.batch.Sends, e.batch.SGEs = append(e.batch.Sends, wr), append(e.batch.SGEs, sges...)
	return e.submit(provider.List{QP: e.qp, Count: 1})
}

func (e *end) post(wr provider.SendWR, sges ...provider.SGE) {
	wr.Flags |= provider.SendSignaled
	if err := e.tryPost(wr, sges...); err != nil {
		e.t.Fatal(err)
	}
}

func (e *end) send(offset, size int) {
	e.post(provider.SendWR{Opcode: provider.OpSend}, e.sge(offset, size))
}

// receive posts a receive whose ID is its offset.
func (e *end) receive(offset, size int) {
	e.batch.Recvs, e.batch.SGEs = append(e.batch.Recvs, provider.RecvWR{ID: uint64(offset), Count: 1}), append(e.batch.SGEs, e.sge(offset, size))
	if err := e.submit(provider.List{QP: e.qp, SRQ: e.srq, Recv: true, Count: 1}); err != nil {
		e.t.Fatal(err)
	}
}

func (e *end) config(kind provider.QPType) provider.QPConfig {
	limits := provider.QPLimits{SendDepth: depth, RecvDepth: depth, SendSGE: 3, RecvSGE: 1, Inline: 64}
	return provider.QPConfig{Type: kind, SendCQ: e.cq, RecvCQ: e.cq, SRQ: e.srq, Limits: limits}
}

func (e *end) listen(space provider.PortSpace, addr string) netip.AddrPort {
	listener := own(e.events.NewID(space))(e.t)
	require.NoError(e.t, listener.Bind(netip.MustParseAddrPort(addr)))
	require.NoError(e.t, listener.Listen(0))
	return listener.Route().Local
}

func (e *end) resolve(space provider.PortSpace, to netip.AddrPort) {
	e.id = own(e.events.NewID(space))(e.t)
	require.NoError(e.t, e.id.ResolveAddr(netip.AddrPort{}, to, time.Second))
	e.event(provider.EventAddrResolved)
	require.NoError(e.t, e.id.ResolveRoute(time.Second))
	e.event(provider.EventRouteResolved)
}

func (e *end) dial(to netip.AddrPort, param provider.ConnParam) {
	e.resolve(provider.SpaceTCP, to)
	e.qp = own(e.id.NewQP(e.pd, e.config(provider.RC)))(e.t)
	require.NoError(e.t, e.id.Connect(param))
}

func (e *end) accept(param provider.ConnParam) provider.Event {
	request := e.event(provider.EventConnectRequest)
	e.id = own(request.ID, nil)(e.t)
	e.qp = own(e.id.NewQP(e.pd, e.config(provider.RC)))(e.t)
	require.NoError(e.t, e.id.Accept(param))
	e.event(provider.EventEstablished)
	return request
}

func connect(client, server *end) {
	client.dial(server.listen(provider.SpaceTCP, "127.0.0.1:0"), generous())
	server.accept(generous())
	client.event(provider.EventEstablished)
}

func pair(t testing.TB) (client, server *end) {
	d := testDevice(t)
	client, server = newEnd(t, d), newEnd(t, d)
	connect(client, server)
	return client, server
}

func fillPattern(b []byte) {
	for i := range b {
		b[i] = byte(i + i>>8 + i>>16)
	}
}
