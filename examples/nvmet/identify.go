package main

import (
	"crypto/sha256"
	"encoding/hex"
	"math/bits"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The pages that an Identify command can ask for.
const (
	identifyNamespace     = 0
	identifyController    = 1
	identifyNamespaceList = 2
	identifyNamespaceIDs  = 3
	identifyCommandSet    = 6
)

const (
	identifySize = 4096
	model        = "rdmaloop nvmet"
	firmware     = "1"
)

func (q *queue) identify(cmd command) {
	page := make(record, identifySize)
	if s := q.fillIdentifyPage(page, cmd); s != statusSuccess {
		q.complete(cmd.id(), s)
		return
	}
	q.completeWithData(cmd, qpactor.Bytes(page))
}

func (q *queue) fillIdentifyPage(page record, cmd command) status {
	// A discovery controller has no namespace, and so can describe only itself.
	if q.controller.discovery && cmd.selector() != identifyController {
		return statusInvalidField
	}
	switch cmd.selector() {
	case identifyController:
		q.target.describeController(page, q.controller)
	case identifyCommandSet:
		// A page of zeros says that the command set adds no limits.
	case identifyNamespaceList:
		// The list has the namespaces whose ids are above the one in the command.
		if cmd.namespaceID() < onlyNamespace {
			page.put32(0, onlyNamespace)
		}
	case identifyNamespace:
		if cmd.namespaceID() != onlyNamespace {
			return statusInvalidNamespace
		}
		q.target.namespace.describe(page)
	case identifyNamespaceIDs:
		if cmd.namespaceID() != onlyNamespace {
			return statusInvalidNamespace
		}
		q.target.namespace.describeIDs(page)
	default:
		return statusInvalidField
	}
	return statusSuccess
}

func (t *target) describeController(page record, c *controller) {
	const memoryPageSize = 4096
	// Hosts expect all the controllers of a subsystem to have the same serial number, even after a
	// restart, so it follows from the subsystem's name.
	serial := sha256.Sum256([]byte(t.nqn))
	page.putText(4, 20, hex.EncodeToString(serial[:])) // SN
	page.putText(24, 40, model)                        // MN
	page.putText(64, 8, firmware)                      // FR
	page[77] = log2(maxTransfer / memoryPageSize)      // MDTS
	page.put16(78, c.id)                               // CNTLID
	page.put32(80, version)                            // VER
	page[259] = maxHeldEvents - 1                      // AERL, which counts from 0
	page[261] = 1 << 2                                 // LPA: logs can be read from an offset
	page.put16(320, 1)                                 // KAS: keep-alives are timed to 100 ms
	page.put16(514, ioDepth)                           // MAXCMD
	page.put32(536, 1|1<<2|1<<20)                      // SGLS: supported, keyed, and with offsets
	if c.discovery {
		page[111] = 2                  // CNTRLTYPE: a discovery controller
		copy(page[768:], discoveryNQN) // SUBNQN
		return
	}
	page[76] = 1 << 1                                 // CMIC: there may be several controllers
	page[111] = 1                                     // CNTRLTYPE: an I/O controller
	page[260] = 1<<1 | 1                              // FRMW: one slot, read-only
	page[512] = 0x66                                  // SQES: a command has 2⁶ bytes
	page[513] = 0x44                                  // CQES: a completion has 2⁴ bytes
	page.put32(516, onlyNamespace)                    // NN
	page[525] = t.namespace.writeCache()              // VWC
	copy(page[768:], t.nqn)                           // SUBNQN
	page.put32(1792, (commandSize+maxCapsuleData)/16) // IOCCSZ, in units of 16 bytes
	page.put32(1796, completionSize/16)               // IORCSZ, likewise
	page[1803] = 1                                    // MSDBD: a command has one SGL descriptor
}

// writeCache returns 1 if the namespace has a volatile write cache, which hosts must flush, and 0
// if it has none.
func (n *namespace) writeCache() uint8 {
	if n.syncer.sync == nil {
		return 0
	}
	return 1
}

func (n *namespace) describe(page record) {
	page.put64(0, n.blocks())   // NSZE
	page.put64(8, n.blocks())   // NCAP
	page.put64(16, n.blocks())  // NUSE
	page[30] = 1                // NMIC: controllers share the namespace
	page[130] = log2(blockSize) // LBADS
}

func (n *namespace) describeIDs(page record) {
	const typeUUID = 3
	page[0] = typeUUID           // NIDT
	page[1] = uint8(len(n.uuid)) // NIDL
	copy(page[4:], n.uuid[:])    // NID
}

// log2 returns the exponent of a power of two.
func log2(n uint) uint8 { return uint8(bits.TrailingZeros(n)) }
