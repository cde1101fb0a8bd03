//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// RC numbers have the top bit of the 24 set. The highest means multicast.
const (
	firstRC     = 1 << 23
	multicastQP = 1<<24 - 1
)

type qp struct {
	dev            *device
	pd             *pd
	sendCQ, recvCQ *cq
	srq            *srq
	number         uint32
	limits         provider.QPLimits
	signalAll      bool
	foreignPeer    atomic.Bool
	// ud is nil on an RC QP.
	ud *datagrams

	// owner is the id that made the QP, under the device's cm lock.
	owner *id
	// awaitsSRQ is under the SRQ's lock.
	awaitsSRQ bool

	mu      sync.Mutex
	attr    provider.QPAttr
	closed  bool
	overrun bool
	stream  *stream

	sends       fifo.Queue[send]
	inline      spool
	sendSlots   *atomic.Int32
	unsignalled int32

	receives  receiveQueue
	current   receive
	receiving bool
}

func (p *pd) NewQP(config provider.QPConfig) (provider.QP, error) {
	q, err := p.newQP(config, localAddr{})
	if err != nil {
		return nil, err
	}
	return q, nil
}

// newQP ties a UD QP to link, or if that is zero to every address.
func (p *pd) newQP(config provider.QPConfig, link localAddr) (*qp, error) {
	d := p.dev
	q := &qp{dev: d, pd: p, limits: config.Limits, signalAll: config.SignalAll}
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	q.srq, _ = config.SRQ.(*srq)
	switch {
	case config.Type != provider.RC && config.Type != provider.UD:
		return nil, fmt.Errorf("QP type %d: %w", config.Type, errors.ErrUnsupported)
	case q.sendCQ == nil || q.recvCQ == nil || config.SRQ != nil && q.srq == nil:
		return nil, invalid("a QP needs a send and a receive CQ, and takes only soft0's queues")
	case q.srq != nil:
		q.limits.RecvDepth, q.limits.RecvSGE = 0, 0
	}
	if err := checkLimits(q.limits); err != nil {
		return nil, err
	}
	q.reset()
	if err := d.use(q.dependencies()...); err != nil {
		return nil, err
	}
	var err error
	if config.Type == provider.UD {
		q.ud, err = newDatagrams(q, link)
	}
	if err == nil {
		if err = d.addQP(q); err != nil && q.ud != nil {
			q.ud.close()
		}
	}
	if err != nil {
		d.unuse(q.dependencies()...)
		return nil, err
	}
	return q, nil
}

func checkLimits(l provider.QPLimits) error {
	return errors.Join(
		checkRange("the send depth", l.SendDepth, 0, maxQueueDepth), checkRange("the receive depth", l.RecvDepth, 0, maxQueueDepth),
		checkRange("the send SGE count", l.SendSGE, 0, maxSGE), checkRange("the receive SGE count", l.RecvSGE, 0, maxSGE),
		checkRange("the inline size", l.Inline, 0, maxInline))
}

func (q *qp) dependencies() []*lifetime {
	all := []*lifetime{&q.pd.life, &q.sendCQ.life, &q.recvCQ.life}
	if q.srq != nil {
		all = append(all, &q.srq.life)
	}
	return all
}

// addQP numbers q. The low 16 bits of a UD QP's number are its UDP port.
func (d *device) addQP(q *qp) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for try := uint32(0); len(d.qps) < maxObjects && (q.ud == nil || try < firstRC>>16); try++ {
		if q.ud != nil {
			q.number = (q.ud.salt+try)<<16%firstRC | uint32(q.ud.local.Port())
		} else {
			d.lastRC = (d.lastRC + 1) % (multicastQP - firstRC)
			q.number = firstRC + d.lastRC
		}
		if d.qps[q.number] == nil {
			d.qps[q.number] = q
			return nil
		}
	}
	return fmt.Errorf("soft0 has no QP number left: %w", syscall.ENOMEM)
}

func (d *device) findQP(number uint32) *qp {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.qps[number]
}

func (q *qp) Number() uint32            { return q.number }
func (q *qp) Limits() provider.QPLimits { return q.limits }

func (q *qp) Capabilities() provider.Capabilities {
	if q.foreignPeer.Load() {
		return capabilities &^ softOnly
	}
	return capabilities
}

// advance does whatever q's queues and socket now allow. Everything that changes them ends with it.
func (q *qp) advance() {
	switch {
	case q.closed:
		return
	case q.attr.State == provider.StateError:
		q.flush()
		return
	case q.stream != nil:
		q.stream.advance()
	case q.ud != nil:
		q.ud.advance()
	}
	if q.overrun && q.attr.State != provider.StateError {
		q.raise(provider.AsyncQPFatal)
		q.fail(errOverrun)
	}
}

func (q *qp) raise(kind provider.AsyncType) { q.dev.raise(provider.AsyncEvent{Type: kind, QP: q}) }

// fail moves q to the error state and ends its connection. The cause is nil for an orderly end.
func (q *qp) fail(cause error) {
	if q.closed || q.attr.State == provider.StateError {
		return
	}
	q.attr.State = provider.StateError
	q.flush()
	q.halt(cause)
	if q.srq != nil {
		q.raise(provider.AsyncLastWQEReached)
	}
}

func (q *qp) flush() {
	q.flushSends()
	for q.receiving || q.srq == nil && q.takeReceive() {
		q.completeReceive(provider.Completion{Status: provider.StatusFlushed})
	}
}

// halt stops q's traffic.
func (q *qp) halt(cause error) {
	if q.stream != nil {
		q.stream.close(cause)
		q.stream = nil
	}
	if q.ud != nil {
		q.ud.unwatch()
	}
	if q.srq != nil {
		q.srq.forget(q)
	}
}

// reset forgets all requests, with no completions. Entries still in a CQ free slots that no longer count.
func (q *qp) reset() {
	if q.receiving && q.srq != nil {
		q.srq.putBack(&q.current)
	}
	q.attr, q.overrun, q.receiving = provider.QPAttr{PathMTU: mtu}, false, false
	q.sends, q.sendSlots, q.unsignalled = fifo.Queue[send]{}, new(atomic.Int32), 0
	q.receives = receiveQueue{depth: q.limits.RecvDepth, maxSGE: q.limits.RecvSGE, slots: new(atomic.Int32)}
	q.inline.clear()
	q.foreignPeer.Store(false)
}

func (q *qp) Close() error {
	d := q.dev
	d.cm.Lock()
	first, err := q.shut()
	if first && q.owner != nil {
		q.owner.qp, q.owner = nil, nil
	}
	d.cm.Unlock()
	if !first {
		return err
	}
	if q.srq != nil {
		q.srq.wake()
	}
	d.mu.Lock()
	delete(d.qps, q.number)
	d.mu.Unlock()
	d.retract(provider.AsyncEvent{QP: q})
	d.unuse(q.dependencies()...)
	return nil
}

func (q *qp) shut() (first bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return false, nil
	case q.ud != nil && len(q.ud.groups) > 0:
		return false, fmt.Errorf("leave its multicast groups first: %w", syscall.EBUSY)
	}
	q.closed = true
	q.halt(nil)
	q.reset()
	if q.ud != nil {
		q.ud.close()
	}
	return true, nil
}

func (q *qp) Query() (provider.QPAttr, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return provider.QPAttr{}, net.ErrClosed
	}
	return q.attr, nil
}
