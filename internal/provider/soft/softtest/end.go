//go:build linux

package softtest

import (
	"io"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// Timeout bounds every wait of a test.
	Timeout = 20 * time.Second
	// AllAccess is every right that a region can have.
	AllAccess = provider.AccessLocalWrite | provider.AccessRemote
	// Depth is the depth of each queue of a QP.
	Depth = 256
	// CRCVariable is the environment variable that asks for a CRC.
	CRCVariable = "RDMALOOP_SOFT_CRC"
)

// Generous returns connection parameters that allow four READs at once, and unlimited retries.
func Generous() provider.ConnParam {
	return provider.ConnParam{ResponderResources: 4, InitiatorDepth: 4, RetryCount: 7, RNRRetryCount: 7}
}

// openDevices counts the devices whose tests have not ended.
var openDevices atomic.Int32

// NewDevice makes a device of the test's own. The test fails if it leaves a descriptor open, or
// rings mapped.
func NewDevice(t testing.TB) *soft.Device {
	count := func() int {
		fds, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(fds)
	}
	// Go's poller takes its descriptors on first use, and keeps them.
	epoll, err := sys.NewEpoll()
	require.NoError(t, err)
	require.NoError(t, epoll.Close())
	d := soft.NewDevice()
	openDevices.Add(1)
	before := count()
	mappedBefore := MappedRings(t, os.Getpid())
	t.Cleanup(func() {
		// A goroutine that is making or freeing rings outlives their connection for a moment.
		assert.Eventually(t, func() bool { return d.RC.RingSlots.Load() == 0 }, Timeout, time.Millisecond)
		assert.Zero(t, d.RC.HeldBytes.Load())
		// An earlier device's connections can get rings at any time. That device checks for both.
		if openDevices.Add(-1) == 0 {
			assert.LessOrEqual(t, count(), before, "open descriptors")
			assert.LessOrEqual(t, MappedRings(t, os.Getpid()), mappedBefore, "mapped rings")
		}
	})
	return d
}

// Own takes the results of a constructor. The func that it returns fails the test on an error, and
// otherwise has the object closed when the test ends.
func Own[T io.Closer](object T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, object.Close()) })
		return object
	}
}

// End is one side of a conversation, with one region, and one CQ for both directions. Its methods
// fail the test on an error, unless they return it.
type End struct {
	T       testing.TB
	Device  *soft.Device
	Events  provider.EventChannel
	Channel provider.CompChannel
	CQ      provider.CQ
	PD      provider.PD
	SRQ     provider.SRQ
	Mem     []byte
	MR      provider.MR
	ID      provider.ID
	QP      provider.QP
	Batch   provider.Batch
}

// NewEnd makes an end that has no id or QP yet.
func NewEnd(t testing.TB, d *soft.Device) *End {
	e := &End{T: t, Device: d}
	var err error
	e.Mem, err = sys.Map(16 << 20)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, sys.Unmap(e.Mem)) })
	e.Events = Own(d.NewEventChannel())(t)
	e.Channel = Own(d.NewCompChannel())(t)
	e.PD = Own(d.NewPD())(t)
	e.CQ = Own(d.NewCQ(1<<16, e.Channel))(t)
	e.MR = Own(e.PD.Register(e.Mem, AllAccess))(t)
	return e
}

// AwaitReadable waits until fd may be readable. It fails the test if deadline has already passed.
func AwaitReadable(t testing.TB, fd int, deadline time.Time) {
	t.Helper()
	require.True(t, time.Now().Before(deadline), "timed out")
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(time.Until(deadline).Milliseconds())+1)
}

// Event waits for the next CM event, which must be of type want.
func (e *End) Event(want provider.EventType) provider.Event {
	e.T.Helper()
	for deadline := time.Now().Add(Timeout); ; AwaitReadable(e.T, e.Events.FD(), deadline) {
		event, ok, err := e.Events.Next()
		require.NoError(e.T, err)
		if ok {
			require.Equal(e.T, want, event.Type, "status %d, cause %v", event.Status, event.Cause)
			return event
		}
	}
}

// NoEvent checks that no CM event is waiting.
func (e *End) NoEvent() {
	e.T.Helper()
	event, ok, err := e.Events.Next()
	require.NoError(e.T, err)
	require.False(e.T, ok, "%+v", event)
}

// Completion waits, as a reactor does, for the next completion, which must have the status want.
func (e *End) Completion(want provider.Status) provider.Completion {
	e.T.Helper()
	var into [1]provider.Completion
	for deadline := time.Now().Add(Timeout); ; AwaitReadable(e.T, e.Channel.FD(), deadline) {
		for more := true; more; {
			_, more, _ = e.Channel.Next()
		}
		require.NoError(e.T, e.CQ.Arm())
		n, err := e.CQ.Poll(into[:])
		require.NoError(e.T, err)
		if n == 1 {
			require.Equal(e.T, want, into[0].Status, "request %d", into[0].ID)
			return into[0]
		}
	}
}

// Success waits for the next completion, which must be a success.
func (e *End) Success() provider.Completion {
	e.T.Helper()
	return e.Completion(provider.StatusSuccess)
}

// Addr returns the address of Mem[offset].
func (e *End) Addr(offset int) uint64 { return uint64(uintptr(unsafe.Pointer(&e.Mem[offset]))) }

// SGE names size bytes of Mem.
func (e *End) SGE(offset, size int) provider.SGE {
	return provider.SGE{Addr: e.Addr(offset), Length: uint32(size), LKey: e.MR.LKey()}
}

// Submit posts Batch as one list, and then empties it.
func (e *End) Submit(list provider.List) error {
	e.Batch.Lists = append(e.Batch.Lists, list)
	e.Device.Post(&e.Batch)
	defer e.Batch.Reset()
	return e.Batch.Lists[0].Err
}

// TryPost posts wr with those buffers.
func (e *End) TryPost(wr provider.SendWR, sges ...provider.SGE) error {
	wr.Count = uint32(len(sges))
	e.Batch.Sends = append(e.Batch.Sends, wr)
	e.Batch.SGEs = append(e.Batch.SGEs, sges...)
	return e.Submit(provider.List{QP: e.QP, Count: 1})
}

// Post posts wr with those buffers, and asks for its completion.
func (e *End) Post(wr provider.SendWR, sges ...provider.SGE) {
	wr.Flags |= provider.SendSignaled
	if err := e.TryPost(wr, sges...); err != nil {
		e.T.Fatal(err)
	}
}

// Send posts a SEND of size bytes of Mem.
func (e *End) Send(offset, size int) {
	e.Post(provider.SendWR{Opcode: provider.OpSend}, e.SGE(offset, size))
}

// Receive posts a receive whose ID is its offset in Mem.
func (e *End) Receive(offset, size int) {
	e.Batch.Recvs = append(e.Batch.Recvs, provider.RecvWR{ID: uint64(offset), Count: 1})
	e.Batch.SGEs = append(e.Batch.SGEs, e.SGE(offset, size))
	if err := e.Submit(provider.List{QP: e.QP, SRQ: e.SRQ, Recv: true, Count: 1}); err != nil {
		e.T.Fatal(err)
	}
}

// Config returns the configuration of a QP on the end's queues.
func (e *End) Config(kind provider.QPType) provider.QPConfig {
	limits := provider.QPLimits{SendDepth: Depth, RecvDepth: Depth, SendSGE: 3, RecvSGE: 1, Inline: 64}
	return provider.QPConfig{Type: kind, SendCQ: e.CQ, RecvCQ: e.CQ, SRQ: e.SRQ, Limits: limits}
}

// Listen starts a listener, and returns its address.
func (e *End) Listen(space provider.PortSpace, addr string) netip.AddrPort {
	listener := Own(e.Events.NewID(space))(e.T)
	require.NoError(e.T, listener.Bind(netip.MustParseAddrPort(addr)))
	require.NoError(e.T, listener.Listen(0))
	return listener.Route().Local
}

// Resolve gives the end a new id, with a route to the address.
func (e *End) Resolve(space provider.PortSpace, to netip.AddrPort) {
	e.ID = Own(e.Events.NewID(space))(e.T)
	require.NoError(e.T, e.ID.ResolveAddr(netip.AddrPort{}, to, time.Second))
	e.Event(provider.EventAddrResolved)
	require.NoError(e.T, e.ID.ResolveRoute(time.Second))
	e.Event(provider.EventRouteResolved)
}

// Dial gives the end a new id and RC QP, and starts to connect them.
func (e *End) Dial(to netip.AddrPort, param provider.ConnParam) {
	e.Resolve(provider.SpaceTCP, to)
	e.QP = Own(e.ID.NewQP(e.PD, e.Config(provider.RC)))(e.T)
	require.NoError(e.T, e.ID.Connect(param))
}

// Accept waits for a request, accepts it with a new QP, and returns its event.
func (e *End) Accept(param provider.ConnParam) provider.Event {
	request := e.Event(provider.EventConnectRequest)
	e.ID = Own(request.ID, nil)(e.T)
	e.QP = Own(e.ID.NewQP(e.PD, e.Config(provider.RC)))(e.T)
	require.NoError(e.T, e.ID.Accept(param))
	e.Event(provider.EventEstablished)
	return request
}

// Connect connects two ends over loopback.
func Connect(client, server *End) {
	client.Dial(server.Listen(provider.SpaceTCP, "127.0.0.1:0"), Generous())
	server.Accept(Generous())
	client.Event(provider.EventEstablished)
}

// Pair returns two connected ends on a new device.
func Pair(t testing.TB) (client, server *End) {
	d := NewDevice(t)
	client, server = NewEnd(t, d), NewEnd(t, d)
	Connect(client, server)
	return client, server
}

// FillPattern fills b with bytes that show whether any of them has moved.
func FillPattern(b []byte) {
	for i := range b {
		b[i] = byte(i + i>>8 + i>>16)
	}
}

// NewUDEnd makes an end with a UD QP at addr.
func NewUDEnd(t testing.TB, d *soft.Device, addr string) *End {
	e := NewEnd(t, d)
	e.ID = Own(e.Events.NewID(provider.SpaceUDP))(t)
	require.NoError(t, e.ID.Bind(netip.AddrPortFrom(netip.MustParseAddr(addr), 0)))
	e.QP = Own(e.ID.NewQP(e.PD, e.Config(provider.UD)))(t)
	return e
}

// Sender returns a func that sends the first size bytes of Mem as a datagram.
func (e *End) Sender(to provider.UDParam) func(size int) {
	path := Own(e.PD.NewAH(to.Path))(e.T)
	return func(size int) {
		e.Batch.AHs = append(e.Batch.AHs, path)
		wr := provider.SendWR{Opcode: provider.OpSendImmediate, Immediate: 7, RemoteQP: to.QP, RemoteKey: to.QKey}
		e.Post(wr, e.SGE(0, size))
	}
}

// UDParam returns the address of the end's UD QP, with no lookup.
func (e *End) UDParam() provider.UDParam {
	gid := e.ID.Route().Local.Addr().As16()
	path := provider.AHAttr{DestGID: gid, Global: true, Port: 1, HopLimit: 9, TrafficClass: 0x20}
	return provider.UDParam{Path: path, QP: e.QP.Number(), QKey: provider.DefaultQKey}
}
