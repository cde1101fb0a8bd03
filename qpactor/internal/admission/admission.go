// Package admission decides whether a process has room for one more accepted connection. It always
// leaves the process some descriptors, QPs and memory for its other work.
//
// Its errors are short enough to send to the peer.
package admission

import (
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// mostSpareDescriptors is the most descriptors that are kept for the process's other work.
	mostSpareDescriptors = 2048
	// baseBytes is about how much memory a connection takes, besides receive buffers of its own.
	baseBytes = 16 << 10
)

// Share is the share of the process's resources that one connection takes.
type Share struct {
	// Device has the connection's QP.
	Device *verbs.Device
	// MaxQP is how many QPs that device can have in all.
	MaxQP int
	// ReceiveBytes is the size of the receive buffers that the connection shares with no other.
	ReceiveBytes int64
}

func (n Share) bytes() int64 { return baseBytes + n.ReceiveBytes }

// Ledger counts the resources of the connections that listeners have admitted. Any goroutine may
// use it.
type Ledger struct {
	usableMemory int64

	mu        sync.Mutex
	usedBytes int64
	usedQPs   map[*verbs.Device]int
}

// NewLedger returns the ledger of a process that may use usableMemory bytes.
func NewLedger(usableMemory int64) *Ledger {
	return &Ledger{usableMemory: usableMemory, usedQPs: map[*verbs.Device]int{}}
}

// Admit counts a connection until Leave, or says which limit it would exceed. Connections may take
// seven eighths of a device's QPs, and half of the memory. The limit on memory never refuses the
// only connection, however large that is.
func (l *Ledger) Admit(n Share) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	mostQPs := n.MaxQP - n.MaxQP/8
	if l.usedQPs[n.Device] >= mostQPs {
		return fmt.Errorf("at its limit of %d connections, which leaves its device some QPs (Config.MaxConns)", mostQPs)
	}
	mostBytes := l.usableMemory / 2
	if l.usedBytes > 0 && l.usedBytes+n.bytes() > mostBytes {
		return fmt.Errorf("at its limit of connections, which may take half of its %d MiB of memory (Config.MaxConns)",
			l.usableMemory>>20)
	}
	l.usedQPs[n.Device]++
	l.usedBytes += n.bytes()
	return nil
}

// Leave stops counting a connection that Admit has counted.
func (l *Ledger) Leave(n Share) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.usedBytes -= n.bytes()
	l.usedQPs[n.Device]--
	if l.usedQPs[n.Device] == 0 {
		delete(l.usedQPs, n.Device)
	}
}

// CheckDescriptors fails if a process that may open limit descriptors is down to its spare ones,
// which are a quarter of them, up to 2,048. Linux always hands out the lowest free number, so
// lowestFree serves as a count of the descriptors in use, whoever has opened them.
func CheckDescriptors(lowestFree, limit int) error {
	spare := min(limit/4, mostSpareDescriptors)
	if lowestFree < limit-spare {
		return nil
	}
	return fmt.Errorf(
		"at its limit of connections, which leaves it some of its %d descriptors (ulimit -n, Config.MaxConns)", limit)
}
