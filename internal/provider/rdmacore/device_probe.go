//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"errors"
	"fmt"
	"sort"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// prober makes trial QPs, to see which sizes the driver grants.
type prober struct {
	pd *C.struct_ibv_pd
	cq *C.struct_ibv_cq
}

// probeLimits finds the limits that no query reports. It fails only for want of locked memory. The
// device is then not set up, and the next listing of the devices probes it again.
func (d *device) probeLimits() error {
	if d.quirks.Has(provider.QuirkIgnoresInline) {
		return nil
	}
	pd, errno := C.rl_ibv_alloc_pd(d.raw)
	if pd == nil {
		return d.memoryShortage(errno)
	}
	defer C.rl_ibv_dealloc_pd(pd)
	const entries = 2
	cq, errno := d.createBareCQ(entries)
	if cq == nil {
		return d.memoryShortage(errno)
	}
	defer C.rl_ibv_destroy_cq(cq)

	p := prober{pd: pd, cq: cq}
	if _, err := p.try(trial{sendDepth: 1}); err != nil {
		return d.memoryShortage(err)
	}
	d.info.MaxInline = p.maxInline()
	if d.quirks.Has(provider.QuirkSendRingIsLimited) {
		d.info.MaxSendRing = p.maxSendRing(d.info.MaxQueueDepth)
	}
	return nil
}

// trial holds the sizes of one trial QP.
type trial struct{ sendDepth, inline int }

// try makes and destroys a QP with the given send depth and inline size, and returns the inline
// size that it was granted.
func (p prober) try(t trial) (int, error) {
	attr := C.struct_ibv_qp_init_attr{
		send_cq: p.cq, recv_cq: p.cq, qp_type: C.uint32_t(provider.RC),
		cap: toCap(provider.QPLimits{SendDepth: t.sendDepth, RecvDepth: 1, SendSGE: 1, RecvSGE: 1, Inline: t.inline}),
	}
	qp, errno := C.rl_ibv_create_qp(p.pd, &attr) //nolint:gocritic // cgo's pointer check expands to 0 == 0
	if qp == nil {
		return 0, errnoError(errno)
	}
	C.rl_ibv_destroy_qp(qp)
	return int(attr.cap.max_inline_data), nil
}

// maxInline searches for the largest inline size that is granted in full. Some drivers refuse a
// size that is too large, and others accept it and grant less.
func (p prober) maxInline() int {
	const ceiling = 1024
	return sort.Search(ceiling, func(size int) bool {
		granted, _ := p.try(trial{sendDepth: 1, inline: size + 1})
		return granted <= size
	})
}

// maxSendRing returns the size in bytes of mlx5's largest send queue, given the depth that the
// device reports. That depth counts 64-byte blocks on older kernels, and 256-byte requests, the
// smallest size, on newer kernels. A QP of half the reported depth fits only in the second case, so
// trying one tells them apart. The driver checks a depth before it takes memory, so only EINVAL
// means that the depth was too great.
func (p prober) maxSendRing(reported int) int {
	const block, smallestRequest = 64, 256
	if _, err := p.try(trial{sendDepth: reported / 2}); errors.Is(err, syscall.EINVAL) {
		return reported * block
	}
	return reported * smallestRequest
}

// memoryShortage explains a probe that failed for want of locked memory. For any other failure it
// returns nil. The device is then listed with no inline size, and an attempt to use it gives the
// real cause.
func (d *device) memoryShortage(err error) error {
	lacksMemory := errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
	if !lacksMemory || !d.quirks.Has(provider.QuirkPinsRings) {
		return nil
	}
	return fmt.Errorf("the locked-memory limit leaves no room for its smallest queues: raise it "+
		"(ulimit -l, LimitMEMLOCK= in a systemd unit, --ulimit memlock in Docker): %w", syscall.ENOMEM)
}
