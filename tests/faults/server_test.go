package faults

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"sync"
	"syscall"
	"testing"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	regionSize = 64 << 10
	nobody     = 65534
)

// server echoes messages, and gives each client the descriptor of a region that holds message 0.
type server struct {
	// onClose may be nil.
	onClose func(c *qpactor.Conn, err error)

	mu      sync.Mutex
	regions map[qpactor.Memory]*qpactor.Region
}

func (s *server) handler() qpactor.Handler {
	return qpactor.Handler{
		OnRequest: func(r *qpactor.Request) {
			// Either failure rejects the request, which the client sees.
			if descriptor, err := s.describe(r.Memory()); err == nil {
				_, _ = r.Accept(descriptor)
			}
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if err := c.Send(m.Data); err != nil {
				c.Abort(err)
			}
		},
		OnClose: s.onClose,
	}
}

func (s *server) describe(memory qpactor.Memory) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.regions[memory] == nil {
		region, err := memory.Expose(regionSize, qpactor.AllowRead|qpactor.AllowWrite)
		if err != nil {
			return nil, err
		}
		copy(region.Bytes(), message(0, regionSize))
		if s.regions == nil {
			s.regions = map[qpactor.Memory]*qpactor.Region{}
		}
		s.regions[memory] = region
	}
	return s.regions[memory].Remote().MarshalBinary()
}

func (s *server) close() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, region := range s.regions {
		err = errors.Join(err, region.Close())
	}
	return err
}

// localServer is a server on a loop of its own in the test's process.
type localServer struct {
	server
	loop    *loop.Loop
	endings chan error
}

func newLocalServer(t *testing.T) *localServer {
	s := &localServer{endings: make(chan error, 64)}
	s.onClose = func(_ *qpactor.Conn, err error) { s.endings <- err }
	t.Cleanup(func() {
		if err := s.close(); err != nil {
			t.Error(err)
		}
	})
	s.loop = rig.NewTidyLoop(t, loop.Config{})
	return s
}

func (s *localServer) listen(t *testing.T, address string, config qpactor.Config) *qpactor.Listener {
	t.Helper()
	return listen(t, s.loop, address, config, s.handler())
}

// startServer runs serverMain in a child process, and returns the address that it listens on.
func startServer(t *testing.T, args ...string) (*testenv.Child, string) {
	t.Helper()
	child := testenv.Start(t, "server", args...)
	return child, child.WaitFor("listening on")
}

func serverMain() {
	var config qpactor.Config
	var loopConfig loop.Config
	flags := flag.NewFlagSet("server", flag.ExitOnError)
	flags.BoolVar(&config.Raw, "raw", false, "")
	flags.DurationVar(&config.PeerTimeout, "peer-timeout", 0, "")
	flags.IntVar(&config.SharedRecvDepth, "shared-recv-depth", 0, "")
	flags.Int64Var(&loopConfig.MemoryLimit, "memory-limit", 0, "")
	memlock := flags.Uint64("memlock", 0, "run as an ordinary user who may lock this many bytes")
	must(flags.Parse(os.Args[1:]))
	if *memlock > 0 {
		must(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: *memlock, Max: *memlock}))
		must(errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)))
		// Only an exec gives all threads the same credentials again, which the kernel insists on.
		must(syscall.Exec("/proc/self/exe", append(os.Args, "-memlock=0"), os.Environ()))
	}

	var err error
	loopConfig.Logger, err = zap.NewProduction(zap.AddStacktrace(zap.FatalLevel))
	must(err)
	l, err := loop.New(loopConfig)
	must(err)
	s := &server{onClose: func(_ *qpactor.Conn, err error) { fmt.Println("closed:", err) }}
	listener, err := qpactor.Listen(l, testenv.ListenAddr(), config, s.handler())
	must(err)
	fmt.Println("listening on", listener.Addr())
	<-l.Done()
}
