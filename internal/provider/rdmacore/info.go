//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"sort"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// The vendor ids of the kernel's software devices.
const (
	vendorRXE = 0xffffff
	vendorSIW = 0x626d74
)

func (d *device) isSIW() bool {
	return d.info.Transport == provider.TransportIWARP && d.info.VendorID == vendorSIW
}

func (d *device) describe() error {
	transport := d.c.device.transport_type
	if transport != C.IBV_TRANSPORT_IB && transport != C.IBV_TRANSPORT_IWARP {
		return fmt.Errorf("its transport is not InfiniBand, RoCE or iWARP: %w", syscall.EOPNOTSUPP)
	}
	var attr C.struct_ibv_device_attr
	if err := returned(C.rl_ibv_query_device(d.c, &attr)); err != nil {
		return err
	}
	d.info = provider.DeviceInfo{
		Name:      C.GoString(&d.c.device.name[0]),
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
	d.info.Capabilities = d.capabilities(attr.atomic_cap != C.IBV_ATOMIC_NONE)
	return nil
}

func (d *device) capabilities(atomics bool) provider.Capabilities {
	caps := provider.CapPinsMemory
	add := func(more provider.Capabilities, present bool) {
		if present {
			caps |= more
		}
	}
	add(provider.CapSRQ, d.info.MaxSRQ > 0)
	if d.info.Transport != provider.TransportIB {
		return caps
	}
	caps |= provider.CapUD | provider.CapSendImmediate | provider.CapWriteImmediate |
		provider.CapWaitsForReceive | provider.CapManualConnect | provider.CapAcceptorSendsFirst
	add(provider.CapAtomics, atomics)
	add(provider.CapMulticast, d.info.MaxMulticastGroups > 0)
	add(provider.CapLastWQEEvent, d.info.MaxSRQ > 0 && (d.info.VendorID != vendorRXE || kernelAtLeast(6, 5)))
	// On Ethernet a loopback address has no GID, so the CM cannot route it.
	port, err := d.queryPort(1)
	add(provider.CapLoopbackAddress, err == nil && linkLayer(&port) == provider.LinkInfiniBand)
	return caps
}

func kernelAtLeast(major, minor int) bool {
	var name unix.Utsname
	if unix.Uname(&name) != nil {
		return false
	}
	var hasMajor, hasMinor int
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &hasMajor, &hasMinor)
	return hasMajor > major || hasMajor == major && hasMinor >= minor
}

// probeInline finds the most inline data that a QP can be created with, which
// no query reports. It is 0 if the device cannot make a QP at all just now.
func (d *device) probeInline() int {
	pd := C.rl_ibv_alloc_pd(d.c)
	if pd == nil {
		return 0
	}
	defer C.rl_ibv_dealloc_pd(pd)
	cq := C.rl_ibv_create_cq(d.c, 2, nil, nil, 0)
	if cq == nil {
		return 0
	}
	defer C.rl_ibv_destroy_cq(cq)

	const ceiling = 1024
	return sort.Search(ceiling, func(size int) bool {
		attr := C.struct_ibv_qp_init_attr{
			send_cq: cq, recv_cq: cq, qp_type: C.uint32_t(provider.RC),
			cap: toCap(provider.QPLimits{SendDepth: 1, RecvDepth: 1, SendSGE: 1, RecvSGE: 1, Inline: size + 1}),
		}
		qp := C.rl_ibv_create_qp(pd, &attr) //nolint:gocritic // cgo's pointer check expands to 0 == 0
		if qp != nil {
			C.rl_ibv_destroy_qp(qp)
		}
		return qp == nil
	})
}
