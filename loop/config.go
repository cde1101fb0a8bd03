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
	// A spin that is shorter than the peer's wake-up never finds its reply.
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
	// to other threads. It spins more and more rarely while that finds no messages. It does not
	// spin while messages go on to goroutines of yours, because those need the thread.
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
	// The worker that polls also runs the callbacks that have been quick. If one of those blocks,
	// the other connections wait for up to 5 ms, and its own connection is then left to other
	// workers.
	Workers int
	// Inline runs all callbacks on the goroutine that polls, for the lowest latency. They must not
	// block. One that blocks for 100 ms is named in the log.
	Inline bool

	// Polling trades CPU for latency.
	Polling Polling
	// Spin is how long PollAdaptive polls after the last work: 100 µs by default.
	//
	// A goroutine that waits for an answer may poll in the loop's place for the same time, up to
	// 1 ms. It may then sleep on the loop's completion channels until 2 ms have passed in all.
	Spin time.Duration

	// MemoryLimit caps the loop's registered memory, in bytes. With or without it, all loops
	// together stay under the process's limit on locked memory.
	MemoryLimit int64
	// ReassemblyLimit caps the memory for managed messages above 64 KiB, from when they begin to
	// arrive until OnMessage returns: 256 MiB by default. Messages that do not fit wait at their
	// senders, and slow senders get only half of the limit. Each loop of a group has a limit of its
	// own.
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
