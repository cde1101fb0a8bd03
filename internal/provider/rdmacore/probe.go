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

// prober makes QPs only to see what the driver says to their sizes.
type prober struct {
	pd *C.struct_ibv_pd
	cq *C.struct_ibv_cq
}

// probeLimits finds the limits that no query reports. A shortage of memory is an error, so that the next listing asks again.
func (d *device) probeLimits() error {
	if d.quirks.Has(provider.QuirkIgnoresInline) {
		return nil
	}
	pd, errno := C.rl_ibv_alloc_pd(d.c)
	if pd == nil {
		return d.shortage(errno)
	}
	defer C.rl_ibv_dealloc_pd(pd)
	cq, errno := C.rl_ibv_create_cq(d.c, 2, nil, nil, 0)
	if cq == nil {
		return d.shortage(errno)
	}
	defer C.rl_ibv_destroy_cq(cq)

	p := prober{pd, cq}
	if _, err := p.try(1, 0); err != nil {
		return d.shortage(err)
	}
	d.info.MaxInline = p.maxInline()
	if d.quirks.Has(provider.QuirkSendRingIsLimited) {
		d.info.MaxSendRing = p.maxSendRing(d.info.MaxQueueDepth)
	}
	return nil
}

// try returns the inline size that a QP with such a send queue is granted.
func (p prober) try(depth, inline int) (int, error) {
	attr := C.struct_ibv_qp_init_attr{
		send_cq: p.cq, recv_cq: p.cq, qp_type: C.uint32_t(provider.RC),
		cap: toCap(provider.QPLimits{SendDepth: depth, RecvDepth: 1, SendSGE: 1, RecvSGE: 1, Inline: inline}),
	}
	qp, errno := C.rl_ibv_create_qp(p.pd, &attr) //nolint:gocritic // cgo's pointer check expands to 0 == 0
	if qp == nil {
		return 0, failure(errno)
	}
	C.rl_ibv_destroy_qp(qp)
	return int(attr.cap.max_inline_data), nil
}

// maxInline allows for both kinds of driver: some refuse a size that they lack, and others accept it and grant less.
func (p prober) maxInline() int {
	const ceiling = 1024
	return sort.Search(ceiling, func(size int) bool {
		granted, _ := p.try(1, size+1)
		return granted <= size
	})
}

// maxSendRing finds out what mlx5's reported depth counts. Older kernels count the ring's blocks, and newer
// ones requests of the smallest size. The driver checks a depth before it takes memory, so only EINVAL is a refusal.
func (p prober) maxSendRing(reported int) int {
	const block, smallestRequest = 64, 256
	if _, err := p.try(reported/2, 0); errors.Is(err, syscall.EINVAL) {
		return reported * block
	}
	return reported * smallestRequest
}

// shortage explains a probe that failed for want of locked memory. It is nil for any
// other failure: the device then has no inline size, and using it gives the real cause.
func (d *device) shortage(err error) error {
	if !d.quirks.Has(provider.QuirkPinsRings) || !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) {
		return nil
	}
	return fmt.Errorf("the locked-memory limit leaves no room for its smallest queues: raise it "+
		"(ulimit -l, LimitMEMLOCK= in a systemd unit, --ulimit memlock in Docker): %w", syscall.ENOMEM)
}
