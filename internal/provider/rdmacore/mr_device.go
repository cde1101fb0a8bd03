//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

func (p *pd) RegisterDevice(mem provider.DeviceMemory, access provider.Access) (provider.MR, error) {
	if mem.Dmabuf == nil {
		m, err := p.registerAddress(mem.Start, mem.Length, access)
		return m, explainPeerMemory(err)
	}
	if !C.rl_has_dmabuf() {
		return nil, errs.Worded(errors.ErrUnsupported,
			"this libibverbs cannot register a dmabuf; install rdma-core 34 or later")
	}
	defer runtime.KeepAlive(mem.Dmabuf)
	m, err := p.newMR(func(m *mr) (errno error) {
		m.addr = p.deviceAddress(mem.Start, mem.Length, access)
		m.raw, errno = C.rl_register_dmabuf(p.raw, C.uint64_t(mem.Start), C.size_t(mem.Length), C.uint64_t(m.addr),
			C.int(mem.Dmabuf.Fd()), C.int(access&^provider.AccessVetted))
		return errno
	})
	return m, explainDmabuf(err)
}

// explainPeerMemory adds the likely cause to a failure to register device memory by its address.
func explainPeerMemory(err error) error {
	switch {
	case errors.Is(err, syscall.EFAULT):
		return fmt.Errorf("%w; the kernel cannot pin that address: check that all of the range is allocated, "+
			"and load a peer memory module such as nvidia-peermem, or else give a dmabuf", err)
	case errors.Is(err, syscall.ENOMEM):
		return fmt.Errorf("%w; the GPU's window on the bus (BAR1) may be full, or ulimit -l too low", err)
	}
	return err
}

// explainDmabuf adds the likely cause to a failure to register a dmabuf.
func explainDmabuf(err error) error {
	switch {
	case errors.Is(err, syscall.EOPNOTSUPP), errors.Is(err, syscall.EPROTONOSUPPORT):
		return fmt.Errorf("%w; the driver cannot register a dmabuf, or the kernel is older than 5.12: "+
			"give the memory's address instead, with a peer memory module such as nvidia-peermem (%w)",
			err, errors.ErrUnsupported)
	case errors.Is(err, syscall.EINVAL), errors.Is(err, syscall.EBADF):
		return fmt.Errorf("%w; the descriptor must be a dmabuf, and the range must lie within it", err)
	case errors.Is(err, syscall.ENOMEM):
		return fmt.Errorf("%w; the GPU's window on the bus (BAR1) may be full", err)
	}
	return err
}
