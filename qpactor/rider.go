package qpactor

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// rider is the 32 bits that a SEND can carry beside its bytes. The zero value is none.
type rider struct {
	value uint32
	kind  riderKind
}

type riderKind uint8

const (
	noRider riderKind = iota
	immediateData
	keyToInvalidate
)

var riderKinds = [...]struct {
	opcode  provider.Opcode
	feature string
}{
	noRider:         {opcode: provider.OpSend},
	immediateData:   {provider.OpSendImmediate, "immediate data"},
	keyToInvalidate: {provider.OpSendInvalidate, "SEND with invalidate"},
}

func (r rider) opcode() provider.Opcode { return riderKinds[r.kind].opcode }

// SendImmediate is [Conn.Send] with 32 bits of immediate data. Kernel iWARP gives [errors.ErrUnsupported].
func (c *Conn) SendImmediate(data []byte, immediate uint32) error {
	return c.sendWithRider(patience{}, data, rider{immediate, immediateData})
}

// SendImmediateContext is [Conn.SendImmediate] that waits for room as [Conn.SendContext] does.
func (c *Conn) SendImmediateContext(ctx context.Context, data []byte, immediate uint32) error {
	return c.sendWithRider(patience{ctx}, data, rider{immediate, immediateData})
}

// SendInvalidate is [Conn.Send] that also revokes a key of the peer's as the message arrives. Kernel clients of storage
// protocols ask for that, since it spares them a request of their own. A key that the peer cannot give up in this way,
// such as a [Region]'s, may end the connection. It needs a raw connection and [verbs.CapSendInvalidate], or gives [errors.ErrUnsupported].
func (c *Conn) SendInvalidate(data []byte, key uint32) error {
	return c.sendInvalidate(patience{}, data, key)
}

// SendInvalidateContext is [Conn.SendInvalidate] that waits for room as [Conn.SendContext] does.
func (c *Conn) SendInvalidateContext(ctx context.Context, data []byte, key uint32) error {
	return c.sendInvalidate(patience{ctx}, data, key)
}

func (c *Conn) sendInvalidate(p patience, data []byte, key uint32) error {
	if c.managed {
		return c.errorOf("send to", fmt.Errorf("a managed peer has no key to invalidate; use a raw connection: %w", errors.ErrUnsupported))
	}
	return c.sendWithRider(p, data, rider{key, keyToInvalidate})
}
