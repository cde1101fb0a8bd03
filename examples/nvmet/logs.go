package main

import (
	"net/netip"
	"strconv"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The logs that a Get Log Page command can ask for.
const (
	logErrors    = 0x01
	logHealth    = 0x02
	logFirmware  = 0x03
	logDiscovery = 0x70
)

// zeros is what a host reads past the end of a log.
var zeros [maxTransfer]byte

func (q *queue) getLogPage(cmd command) {
	const dwordSize = 4
	id := cmd.id()
	page := q.logPage(cmd.selector())
	if page == nil {
		q.complete(id, statusInvalidLogPage)
		return
	}
	size := dwordSize * (uint64(cmd.get32(42)) + 1) // NUMD, which counts from 0
	offset := cmd.get64(48)                         // LPO
	if size > maxTransfer || offset > uint64(len(page)) || offset%dwordSize != 0 {
		q.complete(id, statusInvalidField)
		return
	}
	host, s := cmd.hostMemory(int(size))
	if s != statusSuccess {
		q.complete(id, s)
		return
	}
	end := min(offset+size, uint64(len(page)))
	part := page[offset:end]
	padding := zeros[:int(size)-len(part)]
	segments := []qpactor.Segment{
		{Local: qpactor.Bytes(part), Remote: host},
		{Local: qpactor.Bytes(padding), Remote: host, Offset: uint64(len(part))},
	}
	done := onSuccess(func() { q.complete(id, statusSuccess) })
	q.abortOn(q.conn.WriteBatchFunc(segments, done))
}

// logPage returns a whole log, or nil if the queue's controller does not keep that one.
func (q *queue) logPage(which uint8) record {
	if q.controller.discovery {
		if which != logDiscovery {
			return nil
		}
		return q.target.discoveryLog(q.conn.LocalAddr())
	}
	switch which {
	case logErrors:
		return make(record, 64) // The log has one entry, which is empty.
	case logHealth:
		return q.target.namespace.healthLog()
	case logFirmware:
		return firmwareLog()
	default:
		return nil
	}
}

func (n *namespace) healthLog() record {
	page := make(record, 512)
	if n.syncer.failed.Load() {
		page[0] = 1 << 2 // Critical Warning: reliability is degraded
	}
	page[3] = 100 // Available Spare, in per cent
	return page
}

func firmwareLog() record {
	page := make(record, 512)
	page[0] = 1                  // AFI: slot 1 is active
	page.putText(8, 8, firmware) // FRS1
	return page
}

// discoveryLog returns a log with one entry, for the subsystem. The entry gives the address local,
// at which the host reached the discovery service, because the host is known to reach that address.
func (t *target) discoveryLog(local netip.AddrPort) record {
	const headerSize, entrySize = 1024, 1024
	const familyIPv4, familyIPv6 = 1, 2
	page := make(record, headerSize+entrySize)
	page.put64(0, 1) // GENCTR
	page.put64(8, 1) // NUMREC

	ip := local.Addr().Unmap().WithZone("")
	port := strconv.Itoa(int(local.Port()))
	family := uint8(familyIPv4)
	if ip.Is6() {
		family = familyIPv6
	}
	entry := page[headerSize:]
	entry[0] = 1                         // TRTYPE: RDMA
	entry[1] = family                    // ADRFAM
	entry[2] = 2                         // SUBTYPE: a subsystem with storage
	entry.put16(4, 1)                    // PORTID
	entry.put16(6, anyController)        // CNTLID
	entry.put16(8, adminDepth)           // ASQSZ
	entry.putText(32, 32, port)          // TRSVCID
	copy(entry[256:], t.nqn)             // SUBNQN
	entry.putText(512, 256, ip.String()) // TRADDR
	entry[768] = 1                       // RDMA_QPTYPE: reliable connections
	entry[769] = 1                       // RDMA_PRTYPE: any provider
	entry[770] = 1                       // RDMA_CMS: the RDMA connection manager
	return page
}
