//go:build !cgo || !linux

package rdmacore

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

func open() (provider.Provider, error) { return nil, unavailable() }

func libraries() []Library {
	return []Library{{Name: verbsLibrary, Err: unavailable()}, {Name: cmLibrary, Err: unavailable()}}
}

func unavailable() error {
	if runtime.GOOS != "linux" {
		return sys.ErrNotLinux
	}
	return fmt.Errorf("this program was built with CGO_ENABLED=0 and cannot use RDMA devices; "+
		"rebuild it with CGO_ENABLED=1 and a C compiler, or set RDMALOOP_PROVIDER=soft: %w", errors.ErrUnsupported)
}
