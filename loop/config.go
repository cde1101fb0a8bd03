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

const (
	defaultWorkers         = 256
	defaultSpin            = 100 * time.Microsecond
	defaultReassemblyLimit = 256 << 20
)

// Polling is what the reactor does when it runs out of work.
type Polling uint8

const (
	// PollDefault leaves the choice to the library, which takes PollAdaptive. It costs nothing while idle.
	PollDefault Polling = iota
	// PollEvents arms the completion queues and sleeps at once.
	PollEvents
	// PollAdaptive keeps polling for Config.Spin, then sleeps. It yields its CPU to other threads
	// meanwhile, spins more and more rarely while that finds no messages, and does not spin
	// while messages go on to goroutines of yours, which need the thread.
	PollAdaptive
	// PollBusy never sleeps, and so takes a whole core.
	PollBusy
)

// Config describes a loop. The zero value works.
type Config struct {
	// Provider picks the RDMA stack. By default RDMALOOP_PROVIDER does, or
	// else the kernel's is taken if it has a device, and the embedded one if not.
	Provider verbs.ProviderName
	// Logger hears of failures and of connections that open and close, never
	// of single messages. By default nothing is logged.
	Logger *zap.Logger

	// Workers is the most callbacks that run at once: 256 by default. Workers
	// exist only while there is work. The one that polls also runs callbacks that have been quick. If one of those blocks, others
	// wait up to 5 ms, and its connection is then left to other workers. Setting it with Inline is an error.
	// Callbacks under qpactor.Config.Inline and rpc's handlers are not counted.
	Workers int
	// Inline runs callbacks on the reactor itself, for the lowest latency. They
	// must not block; one that does for 100 ms is named in the log.
	Inline bool

	// Polling trades CPU for latency.
	Polling Polling
	// Spin is how long PollAdaptive polls after the last work: 100 µs by default.
	// A goroutine that waits for an answer may poll in the loop's place for as long, up to 1 ms, and then sleep there until 2 ms have passed.
	Spin time.Duration

	// MemoryLimit caps the loop's registered memory, in bytes. With or without
	// it, all loops together stay under the process's locked-memory limit.
	MemoryLimit int64
	// ReassemblyLimit is the memory for managed messages above 64 KiB, from their start until OnMessage
	// returns: 256 MiB by default. Those that do not fit wait their turn at their senders, and slow senders get only
	// half of it. It can be passed by a little, so that even a message larger than the limit arrives; the
	// manual's memory page says by how much. Each loop of a group has its own.
	ReassemblyLimit int64
}

func (c Config) options() (reactor.Options, error) {
	for field, value := range map[string]int64{
		"Workers": int64(c.Workers), "Spin": int64(c.Spin), "MemoryLimit": c.MemoryLimit, "ReassemblyLimit": c.ReassemblyLimit,
	} {
		if value < 0 {
			return reactor.Options{}, fmt.Errorf("loop.Config.%s is negative; leave it 0 for the default", field)
		}
	}
	o := reactor.Options{
		Log:             cmp.Or(c.Logger, zap.NewNop()),
		Workers:         cmp.Or(c.Workers, defaultWorkers),
		MemoryLimit:     cmp.Or(c.MemoryLimit, bufpool.Unlimited),
		ReassemblyLimit: cmp.Or(c.ReassemblyLimit, defaultReassemblyLimit),
	}
	if c.Inline {
		if c.Workers != 0 {
			return o, fmt.Errorf("loop.Config.Workers is %d, but an Inline loop has none; set only one of them", c.Workers)
		}
		o.Workers = 0
	}
	switch c.Polling {
	case PollEvents:
	case PollDefault, PollAdaptive:
		o.Spin = cmp.Or(c.Spin, defaultSpin)
	case PollBusy:
		o.Spin = reactor.Forever
	default:
		return o, fmt.Errorf("loop.Config.Polling is %d, which is none of the Poll constants", c.Polling)
	}
	var err error
	o.Provider, err = verbs.Open(c.Provider)
	return o, err
}
