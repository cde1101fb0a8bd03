//go:build linux

package ud

import (
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// QP is a UD queue pair. Any goroutine may call its methods, except for those that need the Mutex
// according to [base.Transport] and [base.QP].
type QP struct {
	base.QP
	service *Service
	// bound is the address of the unicast socket. It is a wildcard if no id made the QP.
	bound netip.AddrPort
	// local is the address of the id that made the QP, with its interface. It is zero if no id made
	// the QP.
	local sock.LocalAddr

	// unicast receives the QP's own datagrams, and sends all but those to groups.
	unicast *receiveSocket
	groups  map[netip.Addr]*receiveSocket
	// paused lists the sockets that are not watched, because the QP is not ready to receive.
	paused []*receiveSocket
	// repostAlarm ends the pause if no receive is posted in time.
	repostAlarm engine.Alarm
	// onLoss is nil until KeepDatagrams. It also marks that mode: once it is set, datagrams wait
	// for a receive without limit.
	onLoss func(count uint64)

	// publisher is the socket that sends to groups, from publisherAddr. It is made when it is first
	// needed, in the network namespace in which the QP was made.
	publisher     int
	publisherAddr sock.LocalAddr
	namespace     *netns.Namespace
	// retryAlarm runs while sends wait for room in a socket.
	retryAlarm engine.Alarm
	// shrinkAlarm gives a send buffer that has grown its old size back.
	shrinkAlarm engine.Alarm
	// retries counts the tries since a socket last took a datagram.
	retries int
}

// NewQP makes a UD QP in the RESET state. It uses only the address local, or every address of the
// host if local is zero.
func (s *Service) NewQP(domain *base.PD, config provider.QPConfig, local sock.LocalAddr) (*QP, error) {
	q := &QP{service: s, local: local, publisher: sock.None}
	if err := q.Init(domain, config, q); err != nil {
		return nil, err
	}
	if err := q.open(); err != nil {
		q.Discard()
		return nil, err
	}
	if err := q.NumberUD(q.bound.Port()); err != nil {
		q.CloseSockets()
		q.Discard()
		return nil, err
	}
	return q, nil
}

// open makes the QP's own socket, and records the caller's network namespace. CloseSockets undoes
// it.
func (q *QP) open() error {
	namespace, err := netns.OfCaller()
	if err != nil {
		return err
	}
	fd, err := openUnicastSocket(q.local.Addr)
	if err != nil {
		namespace.Close()
		return err
	}
	q.namespace = namespace
	q.bound = sock.BoundAddr(fd)
	q.unicast = q.addSocket(fd, netip.Addr{})
	q.service.receivers.add(q.RecvEngine())
	return nil
}

// EnterRTS makes a new QP ready for traffic under qkey, as rdma_create_qp does.
func (q *QP) EnterRTS(qkey uint32) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.Attr.State = provider.StateRTS
	q.Attr.Port = base.Port
	q.Attr.QKey = qkey
	q.Advance()
}

// KeepDatagrams has each datagram wait in its socket until there is a receive. It calls onLoss with
// the number that the kernel has dropped for want of room, on any goroutine and with the Mutex
// held.
func (q *QP) KeepDatagrams(onLoss func(count uint64)) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.onLoss = onLoss
}

// PostSends sends the requests of list, up to the first that is refused. It posts a long list in
// parts, and between parts reads this process's own UD sockets, so that those do not overflow.
func (q *QP) PostSends(b *provider.Batch, list *provider.List) error {
	for {
		part := provider.List{First: list.First + list.Posted, Count: min(list.Count-list.Posted, drainInterval)}
		err := q.postPart(b, &part)
		q.service.receivers.noteSent(part.Posted)
		list.Posted += part.Posted
		if err != nil || list.Posted == list.Count {
			return err
		}
	}
}

func (q *QP) postPart(b *provider.Batch, part *provider.List) (err error) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if err := q.CheckCanSend(); err != nil {
		return err
	}
	for ; part.Posted < part.Count; part.Posted++ {
		if err = q.enqueue(b, &b.Sends[part.First+part.Posted]); err != nil {
			break
		}
	}
	q.Advance()
	return err
}

func (q *QP) enqueue(b *provider.Batch, wr *provider.SendWR) error {
	if err := q.CheckSend(b, wr); err != nil {
		return err
	}
	if wr.Opcode != provider.OpSend && wr.Opcode != provider.OpSendImmediate {
		return errs.Invalid("a UD QP can only SEND")
	}
	var path *base.AH
	if int(wr.AH) < len(b.AHs) {
		path, _ = b.AHs[wr.AH].(*base.AH)
	}
	if err := path.CheckUsable(q.Domain); err != nil {
		return err
	}
	return q.EnqueueSend(b, wr, path)
}

// PostReceives queues the receives of list, up to the first that is refused.
func (q *QP) PostReceives(b *provider.Batch, list *provider.List) error {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if err := q.CheckCanReceive(); err != nil {
		return err
	}
	if q.AvailableReceives() == 0 && !q.ExpectsRepost(q.service.RepostGrace) {
		// These datagrams found no receive. The engine would have dropped them, had it run in time.
		q.discardWaiting()
	}
	err := q.EnqueueReceives(b, list)
	q.Advance()
	return err
}

// Advance sends what it can, and resumes the paused sockets if that is due. Everything that changes
// the queues or the sockets ends with this call.
func (q *QP) Advance() {
	if q.Halted() {
		q.Flush()
		return
	}
	if q.Attr.State >= provider.StateRTR {
		q.transmit()
		if len(q.paused) > 0 {
			q.resumeSockets()
		}
	}
	q.FailIfOverrun()
}

// resumeSockets watches the paused sockets again, unless their datagrams must wait for a receive.
func (q *QP) resumeSockets() {
	if q.AvailableReceives() == 0 && q.waitForRepost() {
		return
	}
	for _, s := range q.paused {
		if err := s.Want(sys.Readable); err != nil {
			q.Raise(provider.AsyncQPFatal)
			q.Fail(err)
			return
		}
	}
	clear(q.paused)
	q.paused = q.paused[:0]
}

// BeginReceiving drops the datagrams that arrived before the QP was ready for them.
func (q *QP) BeginReceiving() { q.discardWaiting() }

// Halt stops all sending and receiving. The sockets stay open, so the QP keeps its number.
func (q *QP) Halt(error) {
	q.repostAlarm.Stop()
	q.retryAlarm.Stop()
	for s := range q.sockets {
		s.pause()
	}
}

// CheckClose fails with EBUSY while the QP is attached to a group.
func (q *QP) CheckClose() error {
	if len(q.groups) > 0 {
		return fmt.Errorf("leave its multicast groups first: %w", syscall.EBUSY)
	}
	return nil
}

// CloseSockets closes all of the QP's sockets.
func (q *QP) CloseSockets() {
	q.shrinkAlarm.Stop()
	q.namespace.Close()
	for s := range q.sockets {
		s.close()
	}
	if q.publisher != sock.None {
		sock.Close(q.publisher)
	}
	q.groups = nil
	q.service.receivers.remove(q.RecvEngine())
}

// sockets yields the QP's receiving sockets.
func (q *QP) sockets(yield func(*receiveSocket) bool) {
	if !yield(q.unicast) {
		return
	}
	for _, s := range q.groups {
		if !yield(s) {
			return
		}
	}
}
