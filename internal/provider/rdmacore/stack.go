//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// stack is the provider. There is only one, because librdmacm opens each device once for the whole
// process.
type stack struct {
	// listMu is held while devices are listed, adopted or forgotten.
	listMu  sync.Mutex
	watcher *watcher

	devices  sync.Map // *C.struct_ibv_context → *device
	channels sync.Map // *eventChannel → nil
	handles  atomic.Uintptr
}

// process is the process's one stack.
var process stack

// listing is a result of rdma_get_devices. librdmacm frees none of the contexts in it until the
// listing is freed. So a listing is kept until every device that adopt has made from its contexts
// is gone. stack.listMu guards it.
type listing struct {
	contexts **C.struct_ibv_context
	users    int
}

func (l *listing) release() {
	l.users--
	if l.users == 0 {
		C.rl_rdma_free_devices(l.contexts)
	}
}

// newHandle returns a number that has never been used before. C stores such handles in place of Go
// pointers.
func (s *stack) newHandle() C.uintptr_t { return C.uintptr_t(s.handles.Add(1)) }

func (s *stack) Devices() ([]provider.Device, error) {
	devices, failures := s.list()
	switch {
	case len(devices) > 0:
		return devices, nil
	case failures != nil:
		return nil, failures
	default:
		return nil, diagnose("/", syscall.ENODEV)
	}
}

// list returns the devices that can be used, and why any others cannot.
func (s *stack) list() (devices []provider.Device, failures error) {
	s.listMu.Lock()
	defer s.listMu.Unlock()
	C.rl_discover()
	var count C.int
	contexts, errno := C.rl_rdma_get_devices(&count)
	if contexts == nil {
		if errno == nil {
			errno = syscall.ENODEV
		}
		return nil, diagnose("/", errno)
	}
	list := &listing{contexts: contexts, users: 1} // This call is the first user.
	defer list.release()

	for _, context := range unsafe.Slice(contexts, count) {
		d, err := s.adopt(context, list)
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("open %s: %w", C.GoString(&context.device.name[0]), err))
		} else if !d.removed.Load() {
			devices = append(devices, d)
		}
	}
	if failures != nil {
		failures = fmt.Errorf("%w%s", failures, orSoft)
	}
	return devices, failures
}

// adopt returns the device for a context, and sets it up if it is new. The caller holds s.listMu.
func (s *stack) adopt(context *C.struct_ibv_context, list *listing) (*device, error) {
	if d := s.known(context); d != nil {
		return d, nil
	}
	if s.watcher == nil {
		w, err := startWatcher()
		if err != nil {
			return nil, err
		}
		s.watcher = w
	}
	d, err := newDevice(context, list, s.watcher)
	if err != nil {
		return nil, err
	}
	list.users++
	s.devices.Store(context, d)
	err = s.watcher.add(int(context.async_fd))
	if err != nil || d.nodeIsGone() {
		go d.remove() // remove may call forget, which needs s.listMu.
		return nil, errors.Join(err, d.errRemoved())
	}
	return d, nil
}

func (s *stack) known(context *C.struct_ibv_context) *device {
	value, _ := s.devices.Load(context)
	d, _ := value.(*device)
	return d
}

// deviceOf returns the device for a context. It is fast, unless the device was added since the last
// listing and has to be adopted first.
func (s *stack) deviceOf(context *C.struct_ibv_context) (*device, error) {
	if d := s.known(context); d != nil {
		return d, nil
	}
	_, err := s.list()
	if d := s.known(context); d != nil {
		return d, nil
	}
	if err == nil {
		err = fmt.Errorf("%s cannot be used: %w", C.GoString(&context.device.name[0]), syscall.ENODEV)
	}
	return nil, err
}

func (s *stack) forget(d *device) {
	s.listMu.Lock()
	defer s.listMu.Unlock()
	s.devices.Delete(d.raw)
	d.listing.release()
}
