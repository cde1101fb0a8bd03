// Package gidtable gives each address of a RoCE port one index for good.
//
// A path names its source by a row of the port's GID table, and an address that goes and
// comes back can get another row. Users keep paths and compare them, so they are given the
// index that the address had first, and that is turned into today's row when a handle is made.
package gidtable

import (
	"fmt"
	"maps"
	"math"
	"syscall"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// Table is a port at one moment. It never changes, so any goroutine may read it.
type Table struct {
	// PortInfo has the addresses that are present, under their lasting indexes.
	verbs.PortInfo
	// sources has every address that has been seen, by its lasting index.
	sources map[uint8]source
}

type source struct {
	// row is the address as the device has it, or had it last.
	row  verbs.GIDEntry
	gone bool
}

// Next returns the table that follows t, which may be nil, now that the device describes the port so.
func (t *Table) Next(port verbs.PortInfo) *Table {
	next := &Table{PortInfo: port, sources: map[uint8]source{}}
	if port.LinkLayer != verbs.LinkEthernet {
		return next // InfiniBand's rows stay in place, even when a new subnet prefix changes them.
	}
	if t != nil {
		maps.Copy(next.sources, t.sources)
	}
	for index, s := range next.sources {
		next.sources[index] = source{s.row, true}
	}
	next.GIDs = nil
	// One address can have several rows, on VLANs, so those that have not moved claim their indexes first.
	moved := next.place(port.GIDs, func(old, row verbs.GIDEntry) bool { return old == row })
	for _, row := range next.place(moved, func(old, row verbs.GIDEntry) bool { return old.GID == row.GID && old.Type == row.Type }) {
		next.add(next.spareIndex(row.Index), row)
	}
	return next
}

// place gives rows the indexes of the absent addresses that they match, and returns the other rows.
func (t *Table) place(rows []verbs.GIDEntry, match func(old, row verbs.GIDEntry) bool) (others []verbs.GIDEntry) {
	for _, row := range rows {
		if index, found := t.find(func(s source) bool { return s.gone && match(s.row, row) }); found {
			t.add(index, row)
		} else {
			others = append(others, row)
		}
	}
	return others
}

func (t *Table) add(index uint8, row verbs.GIDEntry) {
	t.sources[index] = source{row: row}
	row.Index = index
	t.GIDs = append(t.GIDs, row)
}

func (t *Table) find(match func(source) bool) (index uint8, found bool) {
	for index, s := range t.sources {
		if match(s) {
			return index, true
		}
	}
	return 0, false
}

// spareIndex returns wanted if no address has had it. Otherwise it takes one from the
// top, which devices fill last, and when all have been used that of an absent address.
func (t *Table) spareIndex(wanted uint8) uint8 {
	if _, taken := t.sources[wanted]; !taken {
		return wanted
	}
	for index := math.MaxUint8; index >= 0; index-- {
		if _, taken := t.sources[uint8(index)]; !taken {
			return uint8(index)
		}
	}
	index, _ := t.find(func(s source) bool { return s.gone })
	return index
}

// Lasting returns the lasting index of the device's row. One that the table does not know stays as it is.
func (t *Table) Lasting(row uint8) uint8 {
	if index, found := t.find(func(s source) bool { return !s.gone && s.row.Index == row }); found {
		return index
	}
	return row
}

// Row is the reverse of Lasting. It fails with EADDRNOTAVAIL while the address is absent.
func (t *Table) Row(index uint8) (uint8, error) {
	switch s, known := t.sources[index]; {
	case !known:
		return index, nil
	case s.gone:
		return 0, fmt.Errorf("its source, %s, is no longer an address of port %d; see `ip address`: %w",
			s.row.GID.Addr(), t.Number, syscall.EADDRNOTAVAIL)
	default:
		return s.row.Index, nil
	}
}
