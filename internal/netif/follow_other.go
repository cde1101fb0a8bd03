//go:build !linux

package netif

import (
	"errors"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/internal/netns"
)

// Follow fails, because it needs Linux.
func Follow(*netns.Namespace, netip.Addr, func(Change)) (stop func(), err error) {
	return nil, errors.ErrUnsupported
}
