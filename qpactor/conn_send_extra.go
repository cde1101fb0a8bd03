package qpactor

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// sendExtra is the 32 bits that a SEND can carry beside its bytes. The zero value is none.
type sendExtra struct {
	value uint32
	kind  extraKind
}

type extraKind uint8

const (
	noExtra extraKind = iota
	immediateData
	keyToInvalidate
)

var extraKinds = [...]struct {
	opcode  provider.Opcode
	feature string
}{
	noExtra:         {opcode: provider.OpSend},
	immediateData:   {provider.OpSendImmediate, "immediate data"},
	keyToInvalidate: {provider.OpSendInvalidate, "SEND with invalidate"},
}

func (extra sendExtra) opcode() provider.Opcode { return extraKinds[extra.kind].opcode }

// SendImmediate is [Conn.Send] with 32 bits of immediate data. Kernel iWARP gives [errors.ErrUnsupported].
func (c *Conn) SendImmediate(data []byte, immediate uint32) error {
	return c.sendWithExtra(dontWait, data, sendExtra{immediate, immediateData})
}

// SendImmediateContext is [Conn.SendImmediate] that waits for room as [Conn.SendContext] does.
func (c *Conn) SendImmediateContext(ctx context.Context, data []byte, immediate uint32) error {
	return c.sendWithExtra(ctx, data, sendExtra{immediate, immediateData})
}

// SendInvalidate is [Conn.Send] that also revokes a key of the peer's as the message arrives. Kernel clients of storage
// protocols ask for that, since it spares them a request of their own. A key that the peer cannot give up in this way,
// such as a [Region]'s, may end the connection. It needs a raw connection and [verbs.CapSendInvalidate], or gives [errors.ErrUnsupported].
func (c *Conn) SendInvalidate(data []byte, key uint32) error {
	return c.sendInvalidate(dontWait, data, key)
}

// SendInvalidateContext is [Conn.SendInvalidate] that waits for room as [Conn.SendContext] does.
func (c *Conn) SendInvalidateContext(ctx context.Context, data []byte, key uint32) error {
	return c.sendInvalidate(ctx, data, key)
}

func (c *Conn) sendInvalidate(ctx context.Context, data []byte, key uint32) error {
	if c.managed {
		return c.errorOf("send to", fmt.Errorf("a managed peer has no key to invalidate; use a raw connection: %w", errors.ErrUnsupported))
	}
	return c.sendWithExtra(ctx, data, sendExtra{key, keyToInvalidate})
}
