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

// extraKinds has the opcode for each kind, and what errors call the feature that it needs.
var extraKinds = [...]struct {
	opcode  provider.Opcode
	feature string
}{
	noExtra:         {opcode: provider.OpSend},
	immediateData:   {opcode: provider.OpSendImmediate, feature: "immediate data"},
	keyToInvalidate: {opcode: provider.OpSendInvalidate, feature: "SEND with invalidate"},
}

func withImmediate(immediate uint32) sendExtra {
	return sendExtra{value: immediate, kind: immediateData}
}

func (x sendExtra) opcode() provider.Opcode { return extraKinds[x.kind].opcode }

// SendImmediate sends a copy of data as [Conn.Send] does, together with 32 bits of immediate data.
// Kernel iWARP has no immediate data, and gives [errors.ErrUnsupported].
func (c *Conn) SendImmediate(data []byte, immediate uint32) error {
	return c.sendWithExtra(dontWait, data, withImmediate(immediate))
}

// SendImmediateContext sends as [Conn.SendImmediate] does, but waits for room until ctx ends.
func (c *Conn) SendImmediateContext(ctx context.Context, data []byte, immediate uint32) error {
	return c.sendWithExtra(ctx, data, withImmediate(immediate))
}

// SendInvalidate sends a copy of data as [Conn.Send] does, and revokes one of the peer's keys as
// the message arrives. Kernel clients of storage protocols ask for that, since it spares them a
// request of their own. Naming a key that the peer cannot give up in this way, such as a
// [Region]'s, may end the connection.
//
// It needs a raw connection and [verbs.CapSendInvalidate], or gives [errors.ErrUnsupported].
func (c *Conn) SendInvalidate(data []byte, key uint32) error {
	return c.sendInvalidate(dontWait, data, key)
}

// SendInvalidateContext sends as [Conn.SendInvalidate] does, but waits for room until ctx ends.
func (c *Conn) SendInvalidateContext(ctx context.Context, data []byte, key uint32) error {
	return c.sendInvalidate(ctx, data, key)
}

func (c *Conn) sendInvalidate(ctx context.Context, data []byte, key uint32) error {
	if c.managed {
		cause := fmt.Errorf("a managed peer has no key to invalidate; use a raw connection: %w", errors.ErrUnsupported)
		return c.errorOf("send to", cause)
	}
	return c.sendWithExtra(ctx, data, sendExtra{value: key, kind: keyToInvalidate})
}

func (c *Conn) sendWithExtra(ctx context.Context, data []byte, extra sendExtra) error {
	c.actor.Lock()
	defer c.unlockAndPush()
	if err := c.room.Refusal(); err != nil {
		return err
	}
	if err := c.requireLocked(extra.opcode().Needs(), extraKinds[extra.kind].feature); err != nil {
		return c.errorOf("send to", err)
	}
	return c.queueCopyLocked(ctx, data, extra)
}
