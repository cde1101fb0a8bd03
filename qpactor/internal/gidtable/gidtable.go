// Package gidtable gives each address of a RoCE port an index that never changes.
//
// A path names its source address by an index into the port's GID table. An address that is removed
// and added again can get another index from the device, but users keep paths and compare them. So
// their paths hold a stable index, which the address got when it was first seen. It is turned into
// the device's present index when an address handle is made.
package gidtable

import (
	"fmt"
	"math"
	"syscall"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// Table is the state of a port at one moment. It never changes, so any goroutine may read it.
type Table struct {
	// PortInfo is as the device gave it, except that its GIDs have their stable indexes.
	verbs.PortInfo
	// addresses has every address that the port has been seen to have, by its stable index.
	addresses map[uint8]address
}

type address struct {
	// entry is as the device has it or, if the address is absent, as the device last had it.
	entry  verbs.GIDEntry
	absent bool
}

// Next returns the table for a new query of the port, in which the addresses of t keep their stable
// indexes. t is nil for the first query.
func (t *Table) Next(port verbs.PortInfo) *Table {
	next := &Table{PortInfo: port, addresses: map[uint8]address{}}
	if port.LinkLayer != verbs.LinkEthernet {
		// InfiniBand's entries keep their indexes, even when a new subnet prefix changes their
		// GIDs.
		return next
	}

	// Every known address counts as absent until one of the device's entries matches it.
	next.GIDs = nil
	if t != nil {
		for index, known := range t.addresses {
			next.addresses[index] = address{entry: known.entry, absent: true}
		}
	}
	// With VLANs one address can have several entries, so those that have not moved go first.
	movedOrAdded := next.restore(port.GIDs, isSameEntry)
	added := next.restore(movedOrAdded, isSameAddress)
	for _, entry := range added {
		next.add(next.spareIndex(entry.Index), entry)
	}
	return next
}

// StableIndex returns the stable index of the address that the device has at deviceIndex. If the
// table has no such address, it returns deviceIndex.
func (t *Table) StableIndex(deviceIndex uint8) uint8 {
	index, found := t.find(func(a address) bool { return !a.absent && a.entry.Index == deviceIndex })
	if !found {
		return deviceIndex
	}
	return index
}

// DeviceIndex returns the device's present index for the address with that stable index. It fails
// with EADDRNOTAVAIL while the address is absent. If the table has never had such an address, it
// returns stableIndex.
func (t *Table) DeviceIndex(stableIndex uint8) (uint8, error) {
	a, known := t.addresses[stableIndex]
	if !known {
		return stableIndex, nil
	}
	if a.absent {
		return 0, fmt.Errorf("its source, %s, is no longer an address of port %d; see `ip address`: %w",
			a.entry.GID.Addr(), t.Number, syscall.EADDRNOTAVAIL)
	}
	return a.entry.Index, nil
}

func isSameEntry(a, b verbs.GIDEntry) bool   { return a == b }
func isSameAddress(a, b verbs.GIDEntry) bool { return a.GID == b.GID && a.Type == b.Type }

// restore gives each of the device's entries the stable index of an absent address that matches it.
// It returns the entries that match none.
func (t *Table) restore(entries []verbs.GIDEntry, match func(a, b verbs.GIDEntry) bool) (unmatched []verbs.GIDEntry) {
	for _, entry := range entries {
		index, found := t.find(func(a address) bool { return a.absent && match(a.entry, entry) })
		if found {
			t.add(index, entry)
		} else {
			unmatched = append(unmatched, entry)
		}
	}
	return unmatched
}

// add records that one of the device's entries is present, under that stable index.
func (t *Table) add(stableIndex uint8, entry verbs.GIDEntry) {
	t.addresses[stableIndex] = address{entry: entry}
	entry.Index = stableIndex
	t.GIDs = append(t.GIDs, entry)
}

func (t *Table) find(match func(address) bool) (stableIndex uint8, found bool) {
	for index, a := range t.addresses {
		if match(a) {
			return index, true
		}
	}
	return 0, false
}

// spareIndex picks the stable index for a new address. That is the device's own index, unless
// another address has had it. The next choice is the highest unused one, since devices fill their
// tables from the bottom. Once all have been used, it takes the index of an absent address.
func (t *Table) spareIndex(deviceIndex uint8) uint8 {
	if _, taken := t.addresses[deviceIndex]; !taken {
		return deviceIndex
	}
	for index := math.MaxUint8; index >= 0; index-- {
		if _, taken := t.addresses[uint8(index)]; !taken {
			return uint8(index)
		}
	}
	index, _ := t.find(func(a address) bool { return a.absent })
	return index
}
