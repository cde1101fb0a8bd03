//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// describe queries the device, and fills in its info, quirks and opcodes.
func (d *device) describe() error {
	transport := d.raw.device.transport_type
	if transport != C.IBV_TRANSPORT_IB && transport != C.IBV_TRANSPORT_IWARP {
		return fmt.Errorf("it has no RC connections, since its transport is not InfiniBand, RoCE or iWARP: %w",
			syscall.EOPNOTSUPP)
	}
	var attr C.struct_ibv_device_attr
	if err := checkResult(C.rl_ibv_query_device(d.raw, &attr)); err != nil {
		return err
	}
	d.info = provider.DeviceInfo{
		Name:      C.GoString(&d.raw.device.name[0]),
		Driver:    driverOf(uint32(attr.vendor_id), d.sysfs),
		Firmware:  C.GoString(&attr.fw_ver[0]),
		GUID:      binary.BigEndian.Uint64(binary.NativeEndian.AppendUint64(nil, uint64(attr.node_guid))),
		VendorID:  uint32(attr.vendor_id),
		PartID:    uint32(attr.vendor_part_id),
		Transport: provider.Transport(transport),
		Ports:     int(attr.phys_port_cnt),

		MaxQP:                 int(attr.max_qp),
		MaxQueueDepth:         int(attr.max_qp_wr),
		MaxSGE:                int(attr.max_sge),
		MaxReadSGE:            int(attr.max_sge_rd),
		MaxCQ:                 int(attr.max_cq),
		MaxCQEntries:          int(attr.max_cqe),
		MaxMR:                 int(attr.max_mr),
		MaxPD:                 int(attr.max_pd),
		MaxAH:                 int(attr.max_ah),
		MaxMRSize:             uint64(attr.max_mr_size),
		MaxSRQ:                int(attr.max_srq),
		MaxSRQDepth:           int(attr.max_srq_wr),
		MaxSRQSGE:             int(attr.max_srq_sge),
		MaxResponderResources: int(attr.max_qp_rd_atom),
		MaxInitiatorDepth:     int(attr.max_qp_init_rd_atom),
		MaxMulticastGroups:    int(attr.max_mcast_grp),
		MaxQPsPerGroup:        int(attr.max_mcast_qp_attach),
	}
	d.info.RoCE = transport == C.IBV_TRANSPORT_IB && d.hasEthernetPort()
	// The quirks depend on CapPinsMemory, and the other capabilities depend on the quirks.
	d.info.Capabilities = provider.CapPinsMemory
	d.quirks = d.info.Quirks()
	if d.quirks.Has(provider.QuirkSRQFlushCrashes) {
		d.info.MaxSRQ = 0
		d.info.MaxSRQDepth = 0
		d.info.MaxSRQSGE = 0
	}
	d.info.Capabilities |= d.capabilities(attr.atomic_cap != C.IBV_ATOMIC_NONE)
	d.opcodeSets = [...]opcodeSets{d.opcodes(provider.RC), d.opcodes(provider.UD)}
	return nil
}

// invalidatingDrivers are the drivers that can post a SEND with invalidate in rdma-core 44. The
// capability flag that the device reports cannot be used, because it describes only the kernel's
// half of a driver.
var invalidatingDrivers = []string{
	"mlx4", provider.DriverMLX5, provider.DriverCXGB4, provider.DriverHNS,
	provider.DriverIRDMA, provider.DriverQEDR, provider.DriverRXE, provider.DriverSIW,
}

// capabilities works out what the device can do. The result never includes CapLoopbackAddress: on
// Ethernet a loopback address has no GID, and on InfiniBand the listening side refuses a request
// that names one.
func (d *device) capabilities(atomics bool) (caps provider.Capabilities) {
	add := func(more provider.Capabilities, present bool) {
		if present {
			caps |= more
		}
	}
	add(provider.CapSRQ, d.info.MaxSRQ > 0)
	add(provider.CapSendInvalidate, slices.Contains(invalidatingDrivers, d.info.Driver))
	if d.info.Transport != provider.TransportIB {
		return caps
	}
	caps |= provider.CapUD | provider.CapSendImmediate | provider.CapWriteImmediate |
		provider.CapWaitsForReceive | provider.CapManualConnect | provider.CapAcceptorSendsFirst
	add(provider.CapAtomics, atomics)
	add(provider.CapMulticast, d.info.MaxMulticastGroups > 0)
	// Soft-RoCE raises the event only from Linux 6.5 on.
	isOldRXE := d.info.Driver == provider.DriverRXE && !sys.KernelAtLeast(6, 5)
	add(provider.CapLastWQEEvent, d.info.MaxSRQ > 0 && !d.quirks.Has(provider.QuirkNoLastWQEEvent) && !isOldRXE)
	return caps
}
