//go:build cgo && linux

package rdmacore

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// knownAttrs is every attribute that provider.QPAttr can carry.
const knownAttrs = provider.AttrState | provider.AttrAccess | provider.AttrPKeyIndex | provider.AttrPort |
	provider.AttrQKey | provider.AttrPath | provider.AttrPathMTU | provider.AttrACKTimeout |
	provider.AttrRetryCount | provider.AttrRNRRetryCount | provider.AttrRecvPSN | provider.AttrInitiatorDepth |
	provider.AttrMinRNRTimer | provider.AttrSendPSN | provider.AttrResponderResources | provider.AttrDestQP

// mtuBytes returns the size that an ibv_mtu stands for, or 0 if it is not valid.
func mtuBytes(mtu C.uint32_t) int {
	if mtu < C.IBV_MTU_256 || mtu > C.IBV_MTU_4096 {
		return 0
	}
	return 128 << mtu
}

// mtuCode returns the ibv_mtu for a size, or 0 if the size is not an MTU.
func mtuCode(bytes int) C.uint32_t {
	for mtu := C.uint32_t(C.IBV_MTU_256); mtu <= C.IBV_MTU_4096; mtu++ {
		if mtuBytes(mtu) == bytes {
			return mtu
		}
	}
	return 0
}

func errPathMTU(bytes int) error {
	return errs.Invalid("the path MTU is %d, and must be 256, 512, 1024, 2048 or 4096", bytes)
}

func toCap(limits provider.QPLimits) C.struct_ibv_qp_cap {
	return C.struct_ibv_qp_cap{
		max_send_wr:     C.uint32_t(limits.SendDepth),
		max_recv_wr:     C.uint32_t(limits.RecvDepth),
		max_send_sge:    C.uint32_t(limits.SendSGE),
		max_recv_sge:    C.uint32_t(limits.RecvSGE),
		max_inline_data: C.uint32_t(limits.Inline),
	}
}

func fromCap(granted C.struct_ibv_qp_cap) provider.QPLimits {
	return provider.QPLimits{
		SendDepth: int(granted.max_send_wr),
		RecvDepth: int(granted.max_recv_wr),
		SendSGE:   int(granted.max_send_sge),
		RecvSGE:   int(granted.max_recv_sge),
		Inline:    int(granted.max_inline_data),
	}
}

func toAHAttr(attr provider.AHAttr) C.struct_ibv_ah_attr {
	return C.struct_ibv_ah_attr{
		grh: C.struct_ibv_global_route{
			dgid:          *(*[16]C.uint8_t)(unsafe.Pointer(&attr.DestGID)),
			flow_label:    C.uint32_t(attr.FlowLabel),
			sgid_index:    C.uint8_t(attr.SourceGIDIndex),
			hop_limit:     C.uint8_t(attr.HopLimit),
			traffic_class: C.uint8_t(attr.TrafficClass),
		},
		dlid:          C.uint16_t(attr.DestLID),
		sl:            C.uint8_t(attr.ServiceLevel),
		src_path_bits: C.uint8_t(attr.SourcePathBits),
		static_rate:   C.uint8_t(attr.StaticRate),
		is_global:     cBool(attr.Global),
		port_num:      C.uint8_t(attr.Port),
	}
}

func fromAHAttr(attr *C.struct_ibv_ah_attr) provider.AHAttr {
	return provider.AHAttr{
		DestGID:        *(*provider.GID)(unsafe.Pointer(&attr.grh.dgid)),
		FlowLabel:      uint32(attr.grh.flow_label),
		SourceGIDIndex: uint8(attr.grh.sgid_index),
		HopLimit:       uint8(attr.grh.hop_limit),
		TrafficClass:   uint8(attr.grh.traffic_class),
		DestLID:        uint16(attr.dlid),
		ServiceLevel:   uint8(attr.sl),
		SourcePathBits: uint8(attr.src_path_bits),
		StaticRate:     uint8(attr.static_rate),
		Global:         attr.is_global != 0,
		Port:           uint8(attr.port_num),
	}
}

func toQPAttr(attr provider.QPAttr, mask provider.QPAttrMask) (to C.struct_ibv_qp_attr, err error) {
	if unknown := mask &^ knownAttrs; unknown != 0 {
		return to, errs.Invalid("unknown attributes %#x", uint32(unknown))
	}
	if mask&provider.AttrPathMTU != 0 && mtuCode(attr.PathMTU) == 0 {
		return to, errPathMTU(attr.PathMTU)
	}
	return C.struct_ibv_qp_attr{
		qp_state:           C.uint32_t(attr.State),
		qp_access_flags:    C.uint32_t(attr.Access),
		pkey_index:         C.uint16_t(attr.PKeyIndex),
		port_num:           C.uint8_t(attr.Port),
		qkey:               C.uint32_t(attr.QKey),
		ah_attr:            toAHAttr(attr.Path),
		path_mtu:           mtuCode(attr.PathMTU),
		timeout:            C.uint8_t(attr.ACKTimeout),
		retry_cnt:          C.uint8_t(attr.RetryCount),
		rnr_retry:          C.uint8_t(attr.RNRRetryCount),
		min_rnr_timer:      C.uint8_t(attr.MinRNRTimer),
		rq_psn:             C.uint32_t(attr.RecvPSN),
		sq_psn:             C.uint32_t(attr.SendPSN),
		max_rd_atomic:      C.uint8_t(attr.InitiatorDepth),
		max_dest_rd_atomic: C.uint8_t(attr.ResponderResources),
		dest_qp_num:        C.uint32_t(attr.DestQP),
	}, nil
}

func fromQPAttr(attr *C.struct_ibv_qp_attr) provider.QPAttr {
	return provider.QPAttr{
		State:              provider.QPState(attr.qp_state),
		Access:             provider.Access(attr.qp_access_flags),
		PKeyIndex:          uint16(attr.pkey_index),
		Port:               uint8(attr.port_num),
		QKey:               uint32(attr.qkey),
		Path:               fromAHAttr(&attr.ah_attr),
		PathMTU:            mtuBytes(attr.path_mtu),
		ACKTimeout:         uint8(attr.timeout),
		RetryCount:         uint8(attr.retry_cnt),
		RNRRetryCount:      uint8(attr.rnr_retry),
		MinRNRTimer:        uint8(attr.min_rnr_timer),
		RecvPSN:            uint32(attr.rq_psn),
		SendPSN:            uint32(attr.sq_psn),
		InitiatorDepth:     uint8(attr.max_rd_atomic),
		ResponderResources: uint8(attr.max_dest_rd_atomic),
		DestQP:             uint32(attr.dest_qp_num),
	}
}
