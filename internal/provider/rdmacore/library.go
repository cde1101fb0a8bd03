//go:build cgo && linux

package rdmacore

/*
#cgo LDFLAGS: -ldl -lpthread

// Each connection makes these calls. They keep no pointer, so their arguments may stay on the stack.
#cgo noescape rl_rdma_get_cm_event
#cgo nocallback rl_rdma_get_cm_event
#cgo noescape rl_rdma_init_qp_attr
#cgo nocallback rl_rdma_init_qp_attr
#cgo noescape rl_ibv_create_qp
#cgo nocallback rl_ibv_create_qp
#cgo noescape rl_ibv_modify_qp
#cgo nocallback rl_ibv_modify_qp
#cgo noescape rl_ibv_query_port
#cgo nocallback rl_ibv_query_port
#cgo noescape rl_ibv_query_ece
#cgo nocallback rl_ibv_query_ece
#cgo noescape rl_ibv_set_ece
#cgo nocallback rl_ibv_set_ece
#cgo noescape rl_rdma_get_remote_ece
#cgo nocallback rl_rdma_get_remote_ece
#cgo noescape rl_rdma_set_local_ece
#cgo nocallback rl_rdma_set_local_ece
#cgo noescape rl_rdma_create_id
#cgo nocallback rl_rdma_create_id

#include <stdlib.h>
#include "library.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

var (
	loadMu sync.Mutex
	loaded = [...]Library{C.RL_LIBIBVERBS: {Name: verbsLibrary}, C.RL_LIBRDMACM: {Name: cmLibrary}}
)

func open() (provider.Provider, error) {
	for _, library := range libraries() {
		if library.Err != nil {
			return nil, library.Err
		}
	}
	keepDriverLocks()
	return &process, nil
}

// keepDriverLocks withdraws the user's promise to mlx5 that the program has one thread. The driver would
// leave out its locks, and abort when a QP is destroyed during a poll. It reads the variable whenever
// anything in the process opens a device, and for all devices, so the value cannot be put back.
func keepDriverLocks() {
	const variable = "MLX5_SINGLE_THREADED"
	if os.Getenv(variable) == "1" {
		_ = os.Unsetenv(variable) // It fails only for a name that is not valid.
	}
}

func libraries() []Library {
	loadMu.Lock()
	defer loadMu.Unlock()
	for i := range loaded {
		if library := &loaded[i]; library.Path == "" {
			library.Path, library.Err = load(i, library.Name)
		}
	}
	return slices.Clone(loaded[:])
}

func load(library int, name string) (path string, err error) {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	var text [4096]C.char
	if C.rl_load(C.int(library), cName, &text[0], C.size_t(len(text))) != 0 {
		return "", fmt.Errorf("load %s: %s; install rdma-core 23 or later "+
			"(Debian, Ubuntu: apt install libibverbs1 librdmacm1 ibverbs-providers; "+
			"Fedora, RHEL: dnf install libibverbs librdmacm)"+orSoft, name, C.GoString(&text[0]))
	}
	return C.GoString(&text[0]), nil
}

// failure is the cause of a call that has failed. Not every path sets errno.
func failure(errno error) error {
	if errno == nil {
		return syscall.EIO
	}
	return explainDenial(errno)
}

// check reads the result of a call that fails with -1 and errno, as the CM's do.
func check(result C.int, errno error) error {
	if result == 0 {
		return nil
	}
	return failure(errno)
}

// returned reads the result of a call that returns its errno, as most verbs do.
// Some drivers negate it.
func returned(result C.int) error {
	if result == 0 {
		return nil
	}
	return explainDenial(syscall.Errno(max(result, -result)))
}

// made reads the result of a call that returns a new object, or NULL and errno.
func made[T any](object *T, errno error) error {
	if object == nil {
		return failure(errno)
	}
	return nil
}

// drained reports whether a fetch failed only because there is no event now.
// The descriptors are level-triggered, so an interrupted fetch comes round again.
func drained(err error) bool {
	return errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.EINTR)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

func inRange(what string, value, least, most int) error {
	if value < least || value > most {
		return invalid("%s is %d, and the device allows %d to %d", what, value, least, most)
	}
	return nil
}

func address[T any](object *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(object))) }

func flag(on bool) C.uint8_t {
	if on {
		return 1
	}
	return 0
}
