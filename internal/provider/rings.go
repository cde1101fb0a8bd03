package provider

import (
	"math/bits"
	"os"
)

// A NIC's queues are rings in the process's memory, pinned under RLIMIT_MEMLOCK. No verb reports
// their size, so these estimates follow rdma-core's drivers, and take mlx5's sizes for one that is
// not named. All are 0 without QuirkPinsRings.

// QPRingBytes estimates the memory that a QP pins. Limits.RecvDepth is 0 on an SRQ.
func (d *DeviceInfo) QPRingBytes(limits QPLimits) int {
	var send, recv int
	switch d.Driver {
	case DriverBnxtRE:
		// Entries have one size, and 128 of them are spare. Each send also has a 16-byte sequence record.
		send, recv = powerOfTwo(limits.SendDepth+129)*(128+16), powerOfTwo(limits.RecvDepth+1)*128
	case DriverIRDMA:
		// A request takes several 32-byte quanta, 258 quanta are spare, and the doorbell's shadow takes a page.
		quanta := max(4, powerOfTwo(limits.SendSGE+1)/2)
		send = powerOfTwo(limits.SendDepth*quanta+258)*32 + os.Getpagesize()
		recv = powerOfTwo(limits.RecvDepth+1) * recvEntry(limits.RecvSGE)
	default:
		send, recv = powerOfTwo(limits.SendDepth*sendEntry(RC, limits)), powerOfTwo(limits.RecvDepth)*recvEntry(limits.RecvSGE)
	}
	if limits.RecvDepth == 0 {
		recv = 0
	}
	return d.pinned(send) + d.pinned(recv)
}

// MaxSendDepth returns the deepest send queue of a QP with the SGEs and inline size of limits.
func (d *DeviceInfo) MaxSendDepth(kind QPType, limits QPLimits) int {
	if d.MaxSendRing == 0 {
		return d.MaxQueueDepth
	}
	return min(d.MaxQueueDepth, d.MaxSendRing/sendEntry(kind, limits))
}

// CQRingBytes estimates the memory that a CQ pins.
func (d *DeviceInfo) CQRingBytes(entries int) int { return d.pinned(powerOfTwo(entries+1) * 64) }

// SRQRingBytes estimates the memory that an SRQ pins. mlx5 doubles the ring to rotate its entries.
func (d *DeviceInfo) SRQRingBytes(depth, sges int) int {
	return d.pinned(powerOfTwo(2*depth+1) * recvEntry(sges))
}

func (d *DeviceInfo) pinned(bytes int) int {
	if !d.has(QuirkPinsRings) {
		return 0
	}
	return roundUp(bytes, os.Getpagesize())
}

// sendEntry is the bytes that one request takes in mlx5's send queue.
func sendEntry(kind QPType, limits QPLimits) int {
	header := 192
	if kind == UD {
		header = 64
	}
	return roundUp(header+max(16*limits.SendSGE, 4+limits.Inline), 64)
}

func recvEntry(sges int) int { return powerOfTwo(16 + 16*max(sges, 1)) }

func powerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
