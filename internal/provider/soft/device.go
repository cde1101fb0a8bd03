//go:build linux

package soft

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
)

const (
	maxQueueDepth  = 1 << 15
	maxSGE         = 8
	maxInline      = 256
	maxCQEntries   = 1 << 22
	maxObjects     = 1 << 20
	maxReadDepth   = 128
	maxMessageSize = 1 << 30
	// mtu is that of RoCE on ordinary Ethernet, so that a datagram is never fragmented.
	mtu = 1024

	capabilities = provider.CapUD | provider.CapMulticast | provider.CapSRQ | provider.CapAtomics |
		provider.CapSendImmediate | provider.CapWriteImmediate | provider.CapWaitsForReceive |
		provider.CapLastWQEEvent | provider.CapLoopbackAddress | provider.CapAcceptorSendsFirst | provider.CapSendInvalidate
	// softOnly is what iWARP cannot negotiate, and so only another soft end is known to have.
	softOnly = provider.CapAtomics | provider.CapSendImmediate | provider.CapWriteImmediate | provider.CapWaitsForReceive
)

// device is both the provider and its one adapter.
type device struct {
	timeouts timeouts

	// cm guards the state of every id. Nothing blocks under it.
	cm sync.Mutex
	// members are the ids in each group.
	members map[netip.Addr][]*id
	// sharers are the bound RC ids that allow their address to be reused.
	sharers map[*id]struct{}

	// mu guards the fields below it, and every object's count of users.
	mu     sync.Mutex
	qps    map[uint32]*qp
	lastRC uint32
	queues []*asyncQueue

	pump   shared[*pump]
	polled shared[*engine]

	keys    keyTable
	readers readers
	// heldBytes is what all connections keep for want of receives.
	heldBytes atomic.Int64
}

var processDevice = sync.OnceValue(newDevice)

// Open returns the provider, which is the same for the whole process.
func Open() (provider.Provider, error) { return processDevice(), nil }

func newDevice() *device {
	d := &device{timeouts: defaultTimeouts(), qps: map[uint32]*qp{}, members: map[netip.Addr][]*id{}, sharers: map[*id]struct{}{}}
	d.pump.open = newPump
	d.polled.open = func() (*engine, error) { return newEngine(d) }
	return d
}

func (d *device) Devices() ([]provider.Device, error) { return []provider.Device{d}, nil }

func (*device) Info() provider.DeviceInfo {
	return provider.DeviceInfo{
		Name: "soft0", Driver: provider.DriverSoft, GUID: 0x0200_736f_6674_3000, Transport: provider.TransportIWARP, Capabilities: capabilities, Ports: 1,
		MaxQP: maxObjects, MaxQueueDepth: maxQueueDepth, MaxSGE: maxSGE, MaxReadSGE: maxSGE, MaxInline: maxInline,
		MaxCQ: maxObjects, MaxCQEntries: maxCQEntries, MaxMR: maxObjects, MaxPD: maxObjects, MaxAH: maxObjects,
		MaxMRSize: 1 << 47, MaxSRQ: maxObjects, MaxSRQDepth: maxQueueDepth, MaxSRQSGE: maxSGE,
		MaxResponderResources: maxReadDepth, MaxInitiatorDepth: maxReadDepth,
		MaxMulticastGroups: maxObjects, MaxQPsPerGroup: maxObjects,
	}
}

func (*device) ActiveMTU(uint8) (int, error) { return mtu, nil }

func (*device) Port(number uint8) (provider.PortInfo, error) {
	if number != 1 {
		return provider.PortInfo{}, invalid("soft0 has no port %d", number)
	}
	info := provider.PortInfo{
		State: provider.PortActive, LinkLayer: provider.LinkEthernet,
		ActiveMTU: mtu, MaxMTU: mtu, MaxMessageSize: maxMessageSize,
	}
	for i, local := range localAddrs() {
		if !needsZone(local.addr) {
			info.Addrs = append(info.Addrs, local.addr)
		}
		if int(local.row) == i {
			info.GIDs = append(info.GIDs, provider.GIDEntry{Index: local.row, GID: local.addr.As16(), Type: provider.GIDRoCEv2})
		}
	}
	return info, nil
}

// localAddr is an address of this host, with its interface's index and its row in the GID table.
type localAddr struct {
	addr  netip.Addr
	index int
	row   uint8
}

// localAddrs is the GID table: loopback first, IPv4 before IPv6, and link-local last. Where a
// sandbox hides the interfaces it still has 127.0.0.1.
func localAddrs() []localAddr {
	var found []localAddr
	interfaces, _ := net.Interfaces()
	for _, link := range interfaces {
		addrs, _ := link.Addrs()
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if err == nil && link.Flags&net.FlagUp != 0 {
				addr := prefix.Addr()
				if needsZone(addr) {
					addr = addr.WithZone(link.Name)
				}
				found = append(found, localAddr{addr: addr, index: link.Index})
			}
		}
	}
	if len(found) == 0 {
		return []localAddr{linkOf(loopback4())}
	}
	rank := func(l localAddr) int {
		if l.addr.IsLoopback() {
			return l.addr.BitLen()
		}
		return 128 + l.addr.BitLen() + flag(needsZone(l.addr))
	}
	slices.SortStableFunc(found, func(a, b localAddr) int { return rank(a) - rank(b) })
	for i := range min(len(found), 0x100) {
		found[i].row = uint8(i)
	}
	return found
}

func (d *device) Post(b *provider.Batch) {
	for i := range b.Lists {
		list := &b.Lists[i]
		list.Posted = 0
		list.Err = d.post(b, list)
	}
}

func (d *device) post(b *provider.Batch, list *provider.List) error {
	available := len(b.Sends)
	if list.Recv {
		available = len(b.Recvs)
	}
	if list.First < 0 || list.Count < 0 || int(list.First)+int(list.Count) > available {
		return invalid("the list lies outside its batch")
	}
	if s, ok := list.SRQ.(*srq); ok && list.Recv {
		return s.post(b, list)
	}
	q, ok := list.QP.(*qp)
	switch {
	case !ok || q.dev != d:
		return invalid("the list names no queue of soft0")
	case list.Recv:
		return q.postRecvs(b, list)
	case q.ud != nil:
		return q.postDatagrams(b, list)
	}
	return q.postSends(b, list)
}

type asyncQueue struct {
	*fdqueue.Queue[provider.AsyncEvent]
	dev *device
}

func (d *device) NewAsyncQueue() (provider.AsyncQueue, error) {
	events, err := fdqueue.New[provider.AsyncEvent]()
	if err != nil {
		return nil, err
	}
	queue := &asyncQueue{events, d}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues = append(d.queues, queue)
	return queue, nil
}

func (a *asyncQueue) Close() error {
	a.dev.mu.Lock()
	defer a.dev.mu.Unlock()
	a.dev.queues = slices.DeleteFunc(a.dev.queues, func(other *asyncQueue) bool { return other == a })
	return a.Queue.Close()
}

func (d *device) raise(event provider.AsyncEvent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, queue := range d.queues {
		queue.Push(event)
	}
}

// retract drops the unread events about the object that subject names.
func (d *device) retract(subject provider.AsyncEvent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, queue := range d.queues {
		queue.Extract(func(e provider.AsyncEvent) bool {
			return e.QP == subject.QP && e.CQ == subject.CQ && e.SRQ == subject.SRQ
		})
	}
}

// lifetime keeps an object open while others depend on it. The device's mu guards it.
type lifetime struct {
	users   int
	retired bool
}

// use adds a user to every one of objects, or to none.
func (d *device) use(objects ...*lifetime) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if slices.ContainsFunc(objects, func(l *lifetime) bool { return l.retired }) {
		return net.ErrClosed
	}
	for _, l := range objects {
		l.users++
	}
	return nil
}

func (d *device) unuse(objects ...*lifetime) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range objects {
		l.users--
	}
}

// retire reports true to the one caller that must now release the object.
func (d *device) retire(l *lifetime, dependents string) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if l.users > 0 {
		return false, fmt.Errorf("close its %s first: %w", dependents, syscall.EBUSY)
	}
	first := !l.retired
	l.retired = true
	return first, nil
}

// shared is a resource that exists only while it has users.
type shared[T interface{ close() error }] struct {
	open  func() (T, error)
	mu    sync.Mutex
	value T
	users int
}

func (s *shared[T]) acquire() (value T, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 {
		if s.value, err = s.open(); err != nil {
			return value, err
		}
	}
	s.users++
	return s.value, nil
}

func (s *shared[T]) release() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users--; s.users > 0 {
		return nil
	}
	var none T
	last := s.value
	s.value = none
	return last.close()
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// checkRange fails unless value lies in [low, high].
func checkRange(what string, value, low, high int) error {
	if value < low || value > high {
		return invalid("%s is %d, and soft0 allows %d to %d", what, value, low, high)
	}
	return nil
}
