//go:build !linux

package soft

import (
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Open fails: the provider needs Linux.
func Open() (provider.Provider, error) { return nil, sys.ErrNotLinux }
