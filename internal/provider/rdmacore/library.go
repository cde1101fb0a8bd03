//go:build cgo && linux

package rdmacore

/*
#cgo LDFLAGS: -ldl -lpthread

// Every connection makes these calls. They keep no pointer, so their arguments may stay on the
// stack.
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
	"fmt"
	"os"
	"slices"
	"sync"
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

// keepDriverLocks unsets MLX5_SINGLE_THREADED, by which a user tells mlx5 that the program has one
// thread. The driver would leave out its locks, and abort when a QP is destroyed during a poll. The
// variable cannot be restored later, because the driver reads it, for all devices, whenever
// anything in the process opens a device.
func keepDriverLocks() {
	const variable = "MLX5_SINGLE_THREADED"
	if os.Getenv(variable) == "1" {
		_ = os.Unsetenv(variable) // It fails only for a name that is not valid.
	}
}

// libraries loads the libraries that are not loaded yet, and returns the state of each.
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
