//go:build !linux

package sys

import (
	"math"
	"net/netip"
)

// DescriptorLimit reports no limit.
func DescriptorLimit() int { return math.MaxInt32 }

// LowestFreeDescriptor reports that none is in use.
func LowestFreeDescriptor(int) int { return 0 }

// UsableMemory reports no limit.
func UsableMemory() int64 { return math.MaxInt64 }

// TCPPortIsFree is never certain.
func TCPPortIsFree(netip.AddrPort, string) bool { return false }
