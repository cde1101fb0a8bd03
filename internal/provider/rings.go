package provider

import (
	"math/bits"
	"os"
)

// A NIC's queues are rings in the process's memory, which are pinned and count against
// RLIMIT_MEMLOCK. No verb reports their size, so this file estimates it in the way that rdma-core's
// drivers compute it. A driver that is not named here is taken to have mlx5's sizes. Every estimate
// is 0 on a device without QuirkPinsRings.

// QPRingBytes estimates the memory that a QP pins. For a QP on an SRQ, limits.RecvDepth is 0.
func (d *DeviceInfo) QPRingBytes(limits QPLimits) int {
	var send, recv int
	switch d.Driver {
	case DriverBnxtRE:
		// All entries have one size. The send ring has some spare entries, and every entry of that
		// ring has a sequence record.
		const entryBytes, spareEntries, sequenceBytes = 128, 128, 16
		send = powerOfTwo(limits.SendDepth+1+spareEntries) * (entryBytes + sequenceBytes)
		recv = powerOfTwo(limits.RecvDepth+1) * entryBytes
	case DriverIRDMA:
		// The send ring is divided into 32-byte quanta. A request takes several, some are spare,
		// and the doorbell's shadow area takes one more page.
		const quantumBytes, spareQuanta, leastQuanta = 32, 258, 4
		quanta := max(leastQuanta, powerOfTwo(limits.SendSGE+1)/2)
		send = powerOfTwo(limits.SendDepth*quanta+spareQuanta)*quantumBytes + os.Getpagesize()
		recv = powerOfTwo(limits.RecvDepth+1) * recvEntryBytes(limits.RecvSGE)
	default:
		send = powerOfTwo(limits.SendDepth * sendEntryBytes(RC, limits))
		recv = powerOfTwo(limits.RecvDepth) * recvEntryBytes(limits.RecvSGE)
	}
	if limits.RecvDepth == 0 {
		recv = 0
	}
	return d.pinnedBytes(send) + d.pinnedBytes(recv)
}

// MaxSendDepth returns the greatest send depth of a QP that has the SGEs and inline size of limits.
func (d *DeviceInfo) MaxSendDepth(kind QPType, limits QPLimits) int {
	if d.MaxSendRing == 0 {
		return d.MaxQueueDepth
	}
	return min(d.MaxQueueDepth, d.MaxSendRing/sendEntryBytes(kind, limits))
}

// CQRingBytes estimates the memory that a CQ pins.
func (d *DeviceInfo) CQRingBytes(entries int) int {
	const entryBytes = 64
	return d.pinnedBytes(powerOfTwo(entries+1) * entryBytes)
}

// SRQRingBytes estimates the memory that an SRQ pins. mlx5 doubles the ring to rotate its entries.
func (d *DeviceInfo) SRQRingBytes(depth, sges int) int {
	return d.pinnedBytes(powerOfTwo(2*depth+1) * recvEntryBytes(sges))
}

// pinnedBytes returns the locked memory that a ring of the given size takes.
func (d *DeviceInfo) pinnedBytes(size int) int {
	if !d.has(QuirkPinsRings) {
		return 0
	}
	return roundUp(size, os.Getpagesize())
}

// These are the sizes, in bytes, of the parts of mlx5's queue entries.
const (
	rcSendHeader = 192
	udSendHeader = 64
	recvHeader   = 16
	inlineHeader = 4
	sgeSize      = 16
	sendBlock    = 64
)

// sendEntryBytes returns the room that one request takes in mlx5's send queue.
func sendEntryBytes(kind QPType, limits QPLimits) int {
	header := rcSendHeader
	if kind == UD {
		header = udSendHeader
	}
	payload := max(sgeSize*limits.SendSGE, inlineHeader+limits.Inline)
	return roundUp(header+payload, sendBlock)
}

// recvEntryBytes returns the room that one receive takes in mlx5's receive queue.
func recvEntryBytes(sges int) int { return powerOfTwo(recvHeader + sgeSize*max(sges, 1)) }

// powerOfTwo rounds n up to a power of two.
func powerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
