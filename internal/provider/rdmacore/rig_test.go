//go:build cgo && linux

package rdmacore_test

import (
	"io"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	p "github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/rdmacore"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const patience = 20 * time.Second

func TestMain(m *testing.M) {
	startDistantThread()
	goleak.VerifyTestMain(m, goleak.IgnoreCurrent())
}

// rig is the guest's device.
type rig struct {
	*testing.T
	stack  p.Provider
	device p.Device
	addr   netip.Addr
	// rnrTimer is what both ends of new connections ask for.
	rnrTimer uint8
}

func newRig(t *testing.T) *rig {
	t.Helper()
	addr := os.Getenv("RDMA_GUEST_ADDR")
	if addr == "" {
		t.Skip("needs the kernel's RDMA stack: run under scripts/rdma-guest")
	}
	r := &rig{T: t, addr: netip.MustParseAddr(addr), stack: must(rdmacore.Open())}
	for _, device := range must(r.stack.Devices()) {
		if slices.Contains(must(device.Port(1)).Addrs, r.addr) {
			r.device = device
		}
	}
	require.NotNil(t, r.device, "no device has %s", addr)
	return r
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// keep closes an object when the test ends.
func keep[T io.Closer](r *rig, object T) T {
	r.Cleanup(func() { require.NoError(r, object.Close()) })
	return object
}

func readable(fd int, within time.Duration) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(within.Milliseconds()))
	return n > 0
}

type source[T any] interface {
	FD() int
	Next() (T, bool, error)
}

// next fetches only when the descriptor says so.
func next[T any](r *rig, from source[T]) T {
	r.Helper()
	for deadline := time.Now().Add(patience); ; {
		require.True(r, time.Now().Before(deadline), "no event")
		if !readable(from.FD(), time.Second) {
			continue
		}
		event, ok, err := from.Next()
		require.NoError(r, err)
		if ok {
			return event
		}
	}
}

func (r *rig) expect(channel p.EventChannel, want p.EventType) p.Event {
	r.Helper()
	event := next(r, channel)
	require.Equal(r, want, event.Type, "%+v", event)
	return event
}

func (r *rig) channel() p.EventChannel { return keep(r, must(r.stack.NewEventChannel())) }

func (r *rig) listen(channel p.EventChannel, addr netip.Addr) p.ID {
	listener := keep(r, must(channel.NewID(p.SpaceTCP)))
	require.NoError(r, listener.Bind(netip.AddrPortFrom(addr, 0)))
	require.NoError(r, listener.Listen(0))
	return listener
}

func qpConfig(kind p.QPType, cq p.CQ, depth int) p.QPConfig {
	return p.QPConfig{
		Type: kind, SendCQ: cq, RecvCQ: cq,
		Limits: p.QPLimits{SendDepth: depth, RecvDepth: depth, SendSGE: 1, RecvSGE: 1, Inline: 16},
	}
}

// end is one side of a connection.
type end struct {
	channel     p.EventChannel
	id          p.ID
	pd          p.PD
	events      p.CompChannel
	cq          p.CQ
	qp          p.QP
	mr          p.MR
	mem         []byte
	established p.Event
}

func (r *rig) equip(channel p.EventChannel, id p.ID, kind p.QPType) *end {
	require.Same(r, r.device, id.Route().Device)
	e := &end{channel: channel, id: id, mem: must(sys.Map(4096))}
	r.Cleanup(func() { require.NoError(r, sys.Unmap(e.mem)) })
	e.pd = keep(r, must(r.device.NewPD()))
	e.mr = keep(r, must(e.pd.Register(e.mem, p.AccessLocalWrite)))
	e.events = keep(r, must(r.device.NewCompChannel()))
	e.cq = keep(r, must(r.device.NewCQ(2048, e.events)))
	e.qp = keep(r, must(id.NewQP(e.pd, qpConfig(kind, e.cq, 300))))
	return e
}

func (e *end) close(r *rig) {
	for _, object := range []io.Closer{e.qp, e.cq, e.events, e.mr, e.pd, e.id} {
		require.NoError(r, object.Close())
	}
}

func (r *rig) dial(listener p.ID) *end {
	channel := r.channel()
	id := keep(r, must(channel.NewID(p.SpaceTCP)))
	require.NoError(r, id.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(r.addr, listener.Route().Local.Port()), patience))
	r.expect(channel, p.EventAddrResolved)
	require.NoError(r, id.ResolveRoute(patience))
	r.expect(channel, p.EventRouteResolved)
	client := r.equip(channel, id, p.RC)
	require.NoError(r, id.Connect(p.ConnParam{ResponderResources: 2, InitiatorDepth: 4, RetryCount: 6, RNRRetryCount: 7, MinRNRTimer: r.rnrTimer}))
	return client
}

func (r *rig) connectTo(channel p.EventChannel, listener p.ID) (client, server *end) {
	client = r.dial(listener)
	request := r.expect(channel, p.EventConnectRequest)
	server = r.equip(channel, keep(r, request.ID), p.RC)
	request.Conn.PrivateData, request.Conn.MinRNRTimer = nil, r.rnrTimer
	require.NoError(r, server.id.Accept(request.Conn))
	client.established = r.expect(client.channel, p.EventEstablished)
	server.established = r.expect(channel, p.EventEstablished)
	return client, server
}

func (r *rig) connect() (client, server *end) {
	channel := r.channel()
	return r.connectTo(channel, r.listen(channel, r.addr))
}

// addRecvs appends a list of one-byte receives, each at its own offset.
func (e *end) addRecvs(b *p.Batch, count int) {
	b.Lists = append(b.Lists, p.List{QP: e.qp, Recv: true, First: int32(len(b.Recvs)), Count: int32(count)})
	for range count {
		at := len(b.Recvs)
		b.Recvs = append(b.Recvs, p.RecvWR{ID: uint64(at), First: uint32(len(b.SGEs)), Count: 1})
		b.SGEs = append(b.SGEs, p.SGE{Addr: uint64(uintptr(unsafe.Pointer(&e.mem[at]))), Length: 1, LKey: e.mr.LKey()})
	}
}

// addSends appends a list of one-byte sends, each of its own index.
func (e *end) addSends(b *p.Batch, count int) {
	b.Lists = append(b.Lists, p.List{QP: e.qp, First: int32(len(b.Sends)), Count: int32(count)})
	for range count {
		at := len(b.Inline)
		b.Sends = append(b.Sends, p.SendWR{Opcode: p.OpSend, Flags: p.SendInline | p.SendSignaled, First: uint32(at), Count: 1})
		b.Inline = append(b.Inline, byte(at))
	}
}

// await polls for count good completions, and allocates nothing.
func (r *rig) await(cq p.CQ, count int, into []p.Completion) {
	for deadline := time.Now().Add(patience); count > 0; {
		n := must(cq.Poll(into[:min(count, len(into))]))
		for i := range n {
			if into[i].Status != p.StatusSuccess {
				r.Fatalf("completion %+v", into[i])
			}
		}
		count -= n
		if n > 0 {
			continue
		}
		if time.Now().After(deadline) {
			r.Fatalf("%d completions are missing", count)
		}
		time.Sleep(time.Millisecond) // the emulated device needs the CPU
	}
}

// exchange sends count bytes from client to server with one Post.
func (r *rig) exchange(client, server *end, count int) {
	var b p.Batch
	server.addRecvs(&b, count)
	client.addSends(&b, count)
	r.device.Post(&b)
	for _, list := range b.Lists {
		require.NoError(r, list.Err)
		require.EqualValues(r, count, list.Posted)
	}
	into := make([]p.Completion, 32)
	r.await(server.cq, count, into)
	r.await(client.cq, count, into)
	require.Equal(r, b.Inline, server.mem[:count])
}
