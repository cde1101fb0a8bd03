// Package echo has the rdmaloop server that every part measures, and the messages that it echoes.
package echo

import (
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Polling is a [loop.Polling] that goes by name in flags and tables.
type Polling loop.Polling

var pollingNames = []string{
	loop.PollDefault: "default", loop.PollEvents: "events", loop.PollAdaptive: "adaptive", loop.PollBusy: "busy",
}

// String returns the name of the mode.
func (p Polling) String() string { return pollingNames[p] }

// Set takes the mode of that name, for package flag.
func (p *Polling) Set(name string) error {
	index := slices.Index(pollingNames, name)
	if index < 0 {
		return fmt.Errorf("want one of %v", pollingNames)
	}
	*p = Polling(index)
	return nil
}

// Mode is how a loop dispatches and polls. The rest of its Config keeps the defaults.
type Mode struct {
	Inline  bool
	Polling Polling
}

// Config describes a loop in this mode.
func (m Mode) Config(provider verbs.ProviderName) loop.Config {
	return loop.Config{Provider: provider, Inline: m.Inline, Polling: loop.Polling(m.Polling)}
}

// NewLoop starts a loop in this mode.
func (m Mode) NewLoop(provider verbs.ProviderName) (*loop.Loop, error) {
	return loop.New(m.Config(provider))
}

// Handler returns a handler that sends every message back.
func Handler() qpactor.Handler {
	return qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		if err := c.Send(m.Data); err != nil {
			c.Abort(err)
		}
	}}
}
