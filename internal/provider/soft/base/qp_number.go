//go:build linux

package base

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"syscall"
)

// A QP number has 24 bits. The top bit is set for an RC QP, and clear for a UD QP. The low 16 bits
// of a UD QP's number are its UDP port.
const (
	// QPNumberMask covers the bits of a QP number.
	QPNumberMask = 1<<24 - 1
	// MulticastQP is the destination of a datagram to a group. No QP has this number.
	MulticastQP = QPNumberMask

	firstRC  = 1 << 23
	portBits = 16
	// numbersPerPort is how many UD QP numbers have the same port.
	numbersPerPort = firstRC >> portBits
)

var errNoNumber = fmt.Errorf("soft0 has no QP number left: %w", syscall.ENOMEM)

// NumberRC gives an RC QP the next free number, by which the device can then find it. It needs no
// lock.
func (q *QP) NumberRC() error {
	d := q.Device
	d.mu.Lock()
	defer d.mu.Unlock()
	for len(d.qps) < MaxObjects {
		d.lastRC = (d.lastRC + 1) % (MulticastQP - firstRC)
		if d.claimNumberLocked(q, firstRC+d.lastRC) {
			return nil
		}
	}
	return errNoNumber
}

// NumberUD gives a UD QP a number that ends in its UDP port, by which the device can then find it.
// The bits above the port are random, so that a new QP on an old port does not take the datagrams
// that were meant for its predecessor. It needs no lock.
func (q *QP) NumberUD(port uint16) error {
	d := q.Device
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.qps) >= MaxObjects {
		return errNoNumber
	}
	start := rand.Uint32N(numbersPerPort)
	for try := range uint32(numbersPerPort) {
		high := (start + try) % numbersPerPort
		if d.claimNumberLocked(q, high<<portBits|uint32(port)) {
			return nil
		}
	}
	return errNoNumber
}

// claimNumberLocked gives q the number, unless another QP has it.
func (d *Device) claimNumberLocked(q *QP, number uint32) bool {
	if d.qps[number] != nil {
		return false
	}
	if d.qps == nil {
		d.qps = map[uint32]Transport{}
	}
	q.number = number
	d.qps[number] = q.transport
	return true
}

func (d *Device) freeNumber(number uint32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.qps, number)
}

// FindQP returns the open QP that has number, or nil.
func (d *Device) FindQP(number uint32) Transport {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.qps[number]
}

// QPs returns the QPs that are open now.
func (d *Device) QPs() []Transport {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.qps))
}
