// Package admission decides whether a process has room for one more accepted
// connection. It always leaves the process some descriptors, QPs and memory for other work.
package admission

import (
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// mostSpareDescriptors caps the quarter of the descriptors that connections leave alone.
	mostSpareDescriptors = 2048
	// baseBytes is a round figure for what a connection takes besides receive buffers of its own.
	baseBytes = 16 << 10
)

// Newcomer is what a connection would take.
type Newcomer struct {
	// Device is where its QP would be, and MaxQP how many QPs that has.
	Device *verbs.Device
	MaxQP  int
	// ReceiveBytes is the size of the receive buffers that it would share with no other.
	ReceiveBytes int64
}

func (n Newcomer) bytes() int64 { return baseBytes + n.ReceiveBytes }

// Ledger counts the connections that listeners have admitted. Any goroutine may use it.
type Ledger struct {
	memory int64

	mu    sync.Mutex
	bytes int64
	qps   map[*verbs.Device]int
}

// NewLedger returns the ledger of a process that may use so many bytes of memory.
func NewLedger(memory int64) *Ledger { return &Ledger{memory: memory, qps: map[*verbs.Device]int{}} }

// Admit counts n until Leave. Connections get seven eighths of a device's QPs and half of
// the memory, though one always fits. The error is short enough to send to the peer.
func (l *Ledger) Admit(n Newcomer) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if most := n.MaxQP - n.MaxQP/8; l.qps[n.Device] >= most {
		return fmt.Errorf("at its limit of %d connections, which leaves its device some QPs (Config.MaxConns)", most)
	}
	if l.bytes > 0 && l.bytes+n.bytes() > l.memory/2 {
		return fmt.Errorf("at its limit of connections, which may take half of its %d MiB of memory (Config.MaxConns)", l.memory>>20)
	}
	l.qps[n.Device]++
	l.bytes += n.bytes()
	return nil
}

// Leave undoes Admit.
func (l *Ledger) Leave(n Newcomer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bytes -= n.bytes()
	l.qps[n.Device]--
	if l.qps[n.Device] == 0 {
		delete(l.qps, n.Device)
	}
}

// CheckDescriptors fails if a process with that limit is down to its spare descriptors. Linux hands
// out the lowest free number, so that is a count of those in use, whoever has opened them.
func CheckDescriptors(lowestFree, limit int) error {
	if lowestFree < limit-min(limit/4, mostSpareDescriptors) {
		return nil
	}
	return fmt.Errorf("at its limit of connections, which leaves it some of its %d descriptors (ulimit -n, Config.MaxConns)", limit)
}
