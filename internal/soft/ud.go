//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/internal/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

var errNoUD = fmt.Errorf("soft0 has no UD yet: %w", errors.ErrUnsupported)

type ah struct{}
type lookup struct{ resend alarm }
type lookupTable struct{ unanswered int }
type datagrams struct {
	salt   uint32
	local  netip.AddrPort
	groups []int
}

func newDatagrams(*qp, netip.Addr) (*datagrams, error)            { return nil, errNoUD }
func prepareDatagramSocket(int)                                   {}
func (*datagrams) close()                                         {}
func (*datagrams) advance()                                       {}
func (*datagrams) unwatch()                                       {}
func (*datagrams) discard()                                       {}
func (*datagrams) dropUnwanted()                                  {}
func (*listener) readLookups()                                    {}
func (*pd) NewAH(provider.AHAttr) (provider.AH, error)            { return nil, errNoUD }
func (*qp) pathOf(*provider.Batch, *provider.SendWR) (*ah, error) { return nil, errNoUD }
func (*qp) AttachMulticast(provider.GID, uint16) error            { return errNoUD }
func (*qp) DetachMulticast(provider.GID, uint16) error            { return errNoUD }
func (*id) Join(netip.Addr, bool) error                           { return errNoUD }
func (*id) Leave(netip.Addr) error                                { return errNoUD }
func (*id) leave(netip.Addr)                                      {}
func (*id) startLookup(provider.ConnParam) error                  { return errNoUD }
func (*id) acceptLookup(provider.ConnParam) error                 { return errNoUD }
func (*id) answerLookup(datagram.Lookup)                          {}
