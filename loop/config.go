package loop

import (
	"cmp"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// These are the defaults that Config documents.
const (
	defaultWorkers = 256
	// The spin must last longer than a sleeping peer takes to wake, or the loop would be asleep
	// again before the peer's reply came.
	defaultSpin            = 100 * time.Microsecond
	defaultReassemblyLimit = 256 << 20
)

// Polling says what a loop does when it runs out of work.
type Polling uint8

const (
	// PollDefault leaves the choice to the library, which takes PollAdaptive. An idle loop then
	// uses no CPU.
	PollDefault Polling = iota
	// PollEvents arms the completion queues and sleeps at once.
	PollEvents
	// PollAdaptive keeps polling for Config.Spin, and then sleeps. While it spins it yields its CPU
	// to other threads. If its spins keep finding no messages, it spins more and more rarely. It
	// does not spin while callbacks hand their messages on to goroutines of yours, because those
	// goroutines need the thread.
	PollAdaptive
	// PollBusy never sleeps, and so takes a whole core.
	PollBusy
)

// Config describes a loop. The zero value works.
type Config struct {
	// Provider picks the RDMA stack. By default the environment variable RDMALOOP_PROVIDER does. If
	// that is not set either, the loop takes the kernel's stack if it has a device, and otherwise
	// the embedded provider.
	Provider verbs.ProviderName
	// Logger is told of failures, and of connections that open and close, but never of single
	// messages. By default nothing is logged.
	Logger *zap.Logger

	// Workers is the most callbacks that run at once: 256 by default. Workers exist only while
	// there is work. Callbacks under qpactor.Config.Inline, and the handlers of package rpc, are
	// not counted. Setting both Workers and Inline is an error.
	//
	// The worker that polls also runs the callbacks that have been quick. If such a callback
	// blocks, the other connections wait for up to 5 ms. The later callbacks of the connection that
	// blocked then run on workers that do not poll.
	Workers int
	// Inline runs all callbacks on the goroutine that polls, for the lowest latency. They must not
	// block. One that blocks for 100 ms is named in the log.
	Inline bool

	// Polling trades CPU for latency.
	Polling Polling
	// Spin is how long PollAdaptive polls after the last work: 100 µs by default.
	//
	// Spin also applies to a goroutine of yours that waits in the library for an answer. That
	// goroutine may poll in the loop's place for Spin or 1 ms, whichever is less. It may then sleep
	// on the loop's completion channels, until 2 ms after its wait began. With PollEvents it only
	// sleeps.
	Spin time.Duration

	// MemoryLimit caps the loop's registered memory, in bytes. By default the loop has no limit of
	// its own. In either case, all loops together stay under the process's limit on locked memory.
	MemoryLimit int64
	// ReassemblyLimit caps the memory for managed messages above 64 KiB, from when they begin to
	// arrive until OnMessage returns: 256 MiB by default. Messages that do not fit wait at their
	// senders. Peers that are slow to finish their messages share only half of the limit. Each loop
	// of a group has a limit of its own.
	//
	// The loop can pass the limit by a little, so that even a message that is larger than the limit
	// arrives. The manual's page on memory says by how much.
	ReassemblyLimit int64
}

// options checks the config, fills in its defaults, and opens its provider.
func (c Config) options() (reactor.Options, error) {
	if err := c.check(); err != nil {
		return reactor.Options{}, err
	}
	options := reactor.Options{
		Log:             cmp.Or(c.Logger, zap.NewNop()),
		MemoryLimit:     cmp.Or(c.MemoryLimit, bufpool.Unlimited),
		ReassemblyLimit: cmp.Or(c.ReassemblyLimit, defaultReassemblyLimit),
	}
	if !c.Inline {
		options.Workers = cmp.Or(c.Workers, defaultWorkers)
	}
	switch c.Polling {
	case PollEvents:
		options.Spin = 0
	case PollDefault, PollAdaptive:
		options.Spin = cmp.Or(c.Spin, defaultSpin)
	case PollBusy:
		options.Spin = reactor.Forever
	}
	var err error
	options.Provider, err = verbs.Open(c.Provider)
	return options, err
}

func (c Config) check() error {
	negative := func(field string) error {
		return fmt.Errorf("loop.Config.%s is negative; leave it 0 for the default", field)
	}
	switch {
	case c.Workers < 0:
		return negative("Workers")
	case c.Spin < 0:
		return negative("Spin")
	case c.MemoryLimit < 0:
		return negative("MemoryLimit")
	case c.ReassemblyLimit < 0:
		return negative("ReassemblyLimit")
	case c.Inline && c.Workers != 0:
		return fmt.Errorf("loop.Config.Workers is %d, but an Inline loop has none; set only one of them", c.Workers)
	case c.Polling > PollBusy:
		return fmt.Errorf("loop.Config.Polling is %d, which is none of the Poll constants", c.Polling)
	}
	return nil
}
