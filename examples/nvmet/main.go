// Nvmet is an NVMe over Fabrics target, which Linux attaches as a disk. It shows
// raw connections, and READs and WRITEs on the program's own memory.
//
//	go run ./examples/nvmet -listen 192.0.2.1:4420 -nqn nqn.2026-01.com.example:disk -size 256
//	nvme connect -t rdma -a 192.0.2.1 -s 4420 -n nqn.2026-01.com.example:disk
//
// With -file it serves a file, and makes a flush or a write with FUA durable before it completes
// the command. SIGINT or SIGTERM ends the connections and syncs the file. Nobody is authenticated.
//
// Each of a host's queues is one connection. Start reading at queue.go, which takes a command and
// sends its completion. A read or a write goes from there through io.go to transfer.go, which has
// the READs and WRITEs. The offsets and the names in capitals are those of the NVMe specifications.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/rdmaloop/rdmaloop/loop"
)

// queueMemory is about how much registered memory the receive buffers of one I/O queue take. It
// includes a share of the admin queue's receive buffers.
const queueMemory = 1200 << 10

type options struct {
	listen, nqn, file string
	sizeMiB, pinMiB   int
	queues, loops     int
	uuid              uuid
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("nvmet: ")
	var o options
	flags := flag.NewFlagSet("nvmet", flag.ExitOnError)
	flags.StringVar(&o.listen, "listen", "", "serve at this `host:port`; NVMe's own port is 4420")
	flags.StringVar(&o.nqn, "nqn", "nqn.2026-01.com.example:nvmet", "the subsystem's `name`")
	flags.IntVar(&o.sizeMiB, "size", 0, "serve this many `MiB` of memory, or make the file that large")
	flags.StringVar(&o.file, "file", "", "serve the file at this `path`")
	flags.Var(&o.uuid, "uuid", "give the file this `UUID`, in place of the one that follows from the file itself")
	flags.IntVar(&o.queues, "queues", 4, "the most I/O queues that a host gets")
	flags.IntVar(&o.loops, "loops", 1, "how many loops, and so cores, share the queues")
	flags.IntVar(&o.pinMiB, "pin", 4096,
		"the most `MiB` that a loop registers, or 0 for no limit; a namespace that does not fit is copied")
	_ = flags.Parse(os.Args[1:]) // Parse exits on an error.
	if err := o.validate(flags.Args()); err != nil {
		log.Print(err)
		flags.Usage()
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// Catch only the first signal, so that a second signal can end a shutdown that hangs on the
	// disk.
	context.AfterFunc(ctx, stop)
	if err := run(ctx, o); err != nil {
		log.Fatal(err)
	}
	fmt.Println("stopped")
}

func (o options) validate(extra []string) error {
	const maxMiB, maxCount = 1 << 30, 128
	hasStorage := o.sizeMiB != 0 || o.file != ""
	switch {
	case len(extra) > 0:
		return fmt.Errorf("unexpected argument %q", extra[0])
	case o.listen == "" || !hasStorage:
		return errors.New("give -listen, and -size or -file")
	case o.file == "" && !o.uuid.isZero():
		return errors.New("-uuid needs -file, since memory is a new disk at each start")
	case !strings.HasPrefix(o.nqn, "nqn.") || len(o.nqn) > maxNameSize || o.nqn == discoveryNQN:
		return fmt.Errorf(`-nqn must begin with "nqn.", have at most %d bytes, and not be the discovery service's`,
			maxNameSize)
	case min(o.sizeMiB, o.pinMiB) < 0 || max(o.sizeMiB, o.pinMiB) > maxMiB:
		return fmt.Errorf("-size and -pin must be from 0 to %d", maxMiB)
	case min(o.queues, o.loops) < 1 || max(o.queues, o.loops) > maxCount:
		return fmt.Errorf("-queues and -loops must be from 1 to %d", maxCount)
	default:
		return nil
	}
}

func (o options) openNamespace() (*namespace, error) {
	if o.file == "" {
		return newMemoryNamespace(o.sizeMiB << 20)
	}
	ns, err := newFileNamespace(o.file, o.sizeMiB<<20, o.nqn)
	if err != nil {
		return nil, err
	}
	if !o.uuid.isZero() {
		ns.uuid = o.uuid
	}
	return ns, nil
}

// loopConfig makes the loops inline, so that callbacks run on the goroutine that polls. That is
// safe because the callbacks are short, and leave each sync to another goroutine.
func (o options) loopConfig() loop.Config {
	warnings := slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})
	return loop.Config{Inline: true, MemoryLimit: int64(o.pinMiB) << 20, Logger: loop.Slog(slog.New(warnings))}
}

func run(ctx context.Context, o options) error {
	ns, err := o.openNamespace()
	if err != nil {
		return err
	}
	loops, err := loop.NewGroup(o.loops, o.loopConfig())
	if err != nil {
		return errors.Join(err, ns.close())
	}
	serveErr := serve(ctx, loops, ns, o)
	closeErr := loops.Close()
	// The namespace must stay mapped until no loop can use it any more.
	for _, l := range loops.Loops() {
		<-l.Done()
	}
	return errors.Join(serveErr, closeErr, ns.close())
}

func serve(ctx context.Context, loops *loop.Group, ns *namespace, o options) error {
	if err := ns.register(loops.Loops(), o.queues*queueMemory); err != nil {
		log.Printf("data will be copied, since the namespace cannot be registered beside a host's queues: %v", err)
	}
	t := newTarget(o.nqn, ns, uint16(o.queues))
	ln, err := t.listen(loops, o.listen)
	if err != nil {
		return err
	}
	fmt.Println("uuid", &ns.uuid)
	fmt.Println("listening", ln.Addr())
	select {
	case <-ctx.Done():
		return nil
	case <-ln.Done():
		return ln.Err()
	}
}
