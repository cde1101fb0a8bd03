package scale

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	concurrentDials = 32
	patience        = time.Minute
)

type job struct {
	Provider verbs.ProviderName
	Address  string
}

// The two processes of a run.
var (
	Server = child.Role[job]{Name: "scale server", Play: serve}
	Client = child.Role[job]{Name: "scale client", Play: drive}
)

// serve answers each idle time that it is sent with its usage after that time.
func serve(j job, parent child.Pipe) error {
	l, err := loop.New(loop.Config{Provider: j.Provider})
	if err != nil {
		return err
	}
	listener, err := qpactor.Listen(l, j.Address, qpactor.Config{}, echo.Handler())
	if err != nil {
		return err
	}
	err = parent.Write(listener.Addr().String())
	for idle := time.Duration(0); err == nil && parent.Read(&idle) == nil; {
		time.Sleep(idle)
		u, usageErr := usageOf(l)
		err = errors.Join(usageErr, parent.Write(u))
	}
	return err
}

func usageOf(l *loop.Loop) (usage, error) {
	runtime.GC()
	runtime.GC() // a sync.Pool lets go in two steps
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	fds, fdsErr := os.ReadDir("/proc/self/fd")
	threads, threadsErr := os.ReadDir("/proc/self/task")
	stats := l.Stats()
	return usage{
		Conns: stats.Conns, FDs: len(fds), Goroutines: runtime.NumGoroutine(), Threads: len(threads),
		Heap: int64(memory.HeapAlloc), Registered: stats.RegisteredBytes,
	}, errors.Join(fdsErr, threadsErr)
}

type caller struct {
	echo.Stream
	conn   *qpactor.Conn
	echoed chan error
}

// drive grows to each count of connections that it is sent, and echoes on old and new alike.
func drive(j job, parent child.Pipe) error {
	l, err := loop.New(loop.Config{Provider: j.Provider})
	if err != nil {
		return err
	}
	var callers []*caller
	for count := 0; err == nil && parent.Read(&count) == nil; {
		for id := len(callers); id < count; id++ {
			callers = append(callers, &caller{echoed: make(chan error, 1)})
			callers[id].ID = uint32(id)
		}
		began := time.Now()
		var next atomic.Int64
		var dialers sync.WaitGroup
		for range concurrentDials {
			dialers.Go(func() {
				for id := next.Add(1) - 1; id < int64(count); id = next.Add(1) - 1 {
					if err := callers[id].call(l, j.Address); err != nil {
						child.Exit(fmt.Errorf("connection %d: %w", id, err))
					}
				}
			})
		}
		dialers.Wait()
		err = parent.Write(time.Since(began))
	}
	return err
}

func (c *caller) call(l *loop.Loop, address string) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if c.conn == nil {
		c.conn, err = qpactor.Dial(ctx, l, address, qpactor.Config{}, qpactor.Handler{
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
				err := c.Check(m.Data)
				c.Received.Add(1)
				c.echoed <- err
			},
			OnClose: func(_ *qpactor.Conn, err error) {
				child.Exit(errors.Join(fmt.Errorf("connection %d ended", c.ID), err))
			},
		})
		if err != nil {
			return err
		}
	}
	if err := c.conn.Send(c.Next()); err != nil {
		return err
	}
	select {
	case err := <-c.echoed:
		return err
	case <-ctx.Done():
		return fmt.Errorf("no echo within %v", patience)
	}
}
