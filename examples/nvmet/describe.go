package main

import (
	"crypto/sha256"
	"encoding/hex"
	"math/bits"
	"net/netip"
	"strconv"
)

const (
	identifySize = 4096
	model        = "rdmaloop nvmet"
	firmware     = "1"
)

func (t *target) describeController(page record, c *controller) {
	// Hosts expect one serial number from all controllers of a subsystem, also after a restart.
	serial := sha256.Sum256([]byte(t.nqn))
	page.putText(4, 20, hex.EncodeToString(serial[:]))
	page.putText(24, 40, model)
	page.putText(64, 8, firmware)
	page[77] = uint8(bits.TrailingZeros(maxTransfer / 4096)) // MDTS
	page.put16(78, c.id)
	page.put32(80, version)
	page[259] = maxHeldEvents - 1 // AERL
	page[261] = 1 << 2            // LPA: logs can be read from an offset
	page.put16(320, 1)            // KAS: the keep-alive timer is good to 100 ms
	page.put16(514, ioDepth)      // MAXCMD
	page.put32(536, 1|1<<2|1<<20) // SGLS: supported, keyed, and with offsets into the capsule
	if c.discovery {
		page[111] = 2 // CNTRLTYPE
		copy(page[768:], discoveryNQN)
		return
	}
	page[76] = 1 << 1                 // CMIC: the subsystem may have several controllers
	page[111] = 1                     // CNTRLTYPE
	page[260] = 1<<1 | 1              // FRMW: one slot, read-only
	page[512], page[513] = 0x66, 0x44 // SQES, CQES
	page.put32(516, theNamespace)     // NN
	page[525] = t.namespace.writeCache()
	copy(page[768:], t.nqn)
	page.put32(1792, (commandSize+maxCapsuleData)/16) // IOCCSZ
	page.put32(1796, completionSize/16)               // IORCSZ
	page[1803] = 1                                    // MSDBD: one SGL descriptor for a command
}

// writeCache is 1 if hosts have to flush.
func (n *namespace) writeCache() uint8 {
	if n.syncer.sync == nil {
		return 0
	}
	return 1
}

func (n *namespace) describe(page record) {
	page.put64(0, n.blocks())                        // NSZE
	page.put64(8, n.blocks())                        // NCAP
	page.put64(16, n.blocks())                       // NUSE
	page[30] = 1                                     // NMIC: shared among controllers
	page[130] = uint8(bits.TrailingZeros(blockSize)) // LBADS
}

func (n *namespace) describeIDs(page record) {
	const typeUUID = 3
	page[0], page[1] = typeUUID, uint8(len(n.uuid))
	copy(page[4:], n.uuid[:])
}

func (n *namespace) healthLog() record {
	page := make(record, 512)
	if n.syncer.failed.Load() {
		page[0] = 1 << 2 // Critical warning: reliability is degraded
	}
	page[3] = 100 // Per cent of spare capacity left
	return page
}

func firmwareLog() record {
	page := make(record, 512)
	page[0] = 1 // AFI
	page.putText(8, 8, firmware)
	return page
}

// discoveryLog names the subsystem at the address by which the host came, which it is known to reach.
func (t *target) discoveryLog(at netip.AddrPort) record {
	page := make(record, 2048)
	header, entry, ip := page[:1024], page[1024:], at.Addr().Unmap().WithZone("")
	header.put64(0, 1) // GENCTR
	header.put64(8, 1) // NUMREC

	entry[0], entry[1], entry[2] = 1, 1, 2 // RDMA, IPv4, a subsystem with storage
	if ip.Is6() {
		entry[1] = 2
	}
	entry.put16(4, 1) // PORTID
	entry.put16(6, anyController)
	entry.put16(8, adminDepth)
	entry.putText(32, 32, strconv.Itoa(int(at.Port())))
	copy(entry[256:], t.nqn)
	entry.putText(512, 256, ip.String())
	entry[768], entry[769], entry[770] = 1, 1, 1 // Reliable connections, of any provider, by the RDMA CM
	return page
}
