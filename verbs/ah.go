package verbs

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// AHAttr is the path to a port or a group. It is comparable, so it can key a
// cache of AHs. [PortInfo.PathTo] and [PortInfo.ReplyPath] build one.
type AHAttr struct {
	// Port is the local port to leave by.
	Port uint8
	// Global says that packets carry a GRH or an IP header, which is made from the next five
	// fields. Ethernet requires it.
	Global         bool
	DestGID        GID
	SourceGIDIndex uint8
	HopLimit       uint8
	TrafficClass   uint8
	FlowLabel      uint32
	// The remaining fields address an InfiniBand link.
	DestLID        uint16
	ServiceLevel   uint8
	SourcePathBits uint8
	StaticRate     uint8
}

// String names the destination.
func (a AHAttr) String() string {
	if a.Global {
		return a.DestGID.Addr().String()
	}
	return fmt.Sprintf("LID %d", a.DestLID)
}

func (a AHAttr) raw() provider.AHAttr {
	return provider.AHAttr{
		Port: a.Port, Global: a.Global, DestGID: a.DestGID, SourceGIDIndex: a.SourceGIDIndex,
		HopLimit: a.HopLimit, TrafficClass: a.TrafficClass, FlowLabel: a.FlowLabel,
		DestLID: a.DestLID, ServiceLevel: a.ServiceLevel, SourcePathBits: a.SourcePathBits, StaticRate: a.StaticRate,
	}
}

func publicAHAttr(a provider.AHAttr) AHAttr {
	return AHAttr{
		Port: a.Port, Global: a.Global, DestGID: a.DestGID, SourceGIDIndex: a.SourceGIDIndex,
		HopLimit: a.HopLimit, TrafficClass: a.TrafficClass, FlowLabel: a.FlowLabel,
		DestLID: a.DestLID, ServiceLevel: a.ServiceLevel, SourcePathBits: a.SourcePathBits, StaticRate: a.StaticRate,
	}
}

// pathAdvice is added to errors about a path, for which drivers give only an errno.
const pathAdvice = "on Ethernet the path needs Global, a SourceGIDIndex of the destination's IP family, " +
	"and a destination that is up and reachable from that port"

type ahHandle = handle.Of[provider.AH]

// AH is an address handle: a resolved path that datagrams can be sent along.
type AH struct {
	ahHandle
	// inner is the same value as in ahHandle. Reading it with handle.Get during a post would move
	// the caller's work requests to the heap.
	inner  provider.AH
	pd     *PD
	attr   AHAttr
	closed atomic.Bool
}

// NewAH resolves a path and returns a handle for it. On RoCE it can block for seconds while the
// neighbour is looked up, so keep the result and reuse it.
func (pd *PD) NewAH(attr AHAttr) (*AH, error) {
	inner, err := pd.createAH(attr)
	if err != nil {
		return nil, pd.device.createFailed("AH for "+attr.String(), err)
	}
	return &AH{ahHandle: handle.To(inner), inner: inner, pd: pd, attr: attr}, nil
}

func (pd *PD) createAH(attr AHAttr) (provider.AH, error) {
	d := pd.device
	if err := d.need(CapUD, "datagrams (UD)"); err != nil {
		return nil, err
	}
	// Each datagram is checked against its port's MTU, which a query of the port records.
	if d.mtus.get(attr.Port) == 0 {
		if _, err := d.Port(attr.Port); err != nil {
			return nil, err
		}
	}
	inner, err := pd.raw().NewAH(attr.raw())
	if err != nil && !errors.Is(err, net.ErrClosed) {
		return nil, fmt.Errorf("%w; %s", err, pathAdvice)
	}
	return inner, err
}

// Attr returns the path that the AH was made for.
func (ah *AH) Attr() AHAttr { return ah.attr }

// Close releases the AH. Wait first for the completions of the sends that use it.
func (ah *AH) Close() error {
	if err := ah.inner.Close(); err != nil {
		return failed("close AH", err)
	}
	ah.closed.Store(true)
	return nil
}
