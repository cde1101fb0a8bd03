package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// workload is what the clients send: count messages of size bytes on each of conns connections.
type workload struct {
	conns, count, size int
	// timeout is how long a client waits for one echo.
	timeout time.Duration
}

// measure dials all the connections, runs them all at once, and prints the figures.
func measure(l *loop.Loop, address string, config qpactor.Config, w workload) error {
	results := make(chan error, w.conns)
	clients := make([]*client, w.conns)
	for i := range clients {
		cl := newClient(w, i, results)
		handler := qpactor.Handler{OnMessage: cl.onMessage, OnClose: cl.onClose}
		conn, err := qpactor.Dial(context.Background(), l, address, config, handler)
		if err != nil {
			return err
		}
		cl.conn = conn
		clients[i] = cl
	}

	start := time.Now()
	for _, cl := range clients {
		// Do runs a function as one of the connection's callbacks. It fails only if the connection
		// has ended, and then OnClose reports why.
		_ = cl.conn.Do(cl.start)
	}
	for range clients {
		if err := <-results; err != nil {
			return err
		}
	}

	var times []time.Duration
	var elapsed time.Duration
	for _, cl := range clients {
		times = append(times, cl.times...)
		elapsed = max(elapsed, cl.finishedAt.Sub(start))
	}
	printFigures(address, w, times, elapsed)
	return nil
}

func printFigures(address string, w workload, times []time.Duration, elapsed time.Duration) {
	slices.Sort(times)
	percentile := func(p int) (microseconds float64) {
		rank := (len(times)*p + 99) / 100
		return times[rank-1].Seconds() * 1e6
	}
	rate := float64(len(times)) / elapsed.Seconds()
	fmt.Printf("server    %s\n", address)
	fmt.Printf("echoes    %d × %d of %d bytes, all correct\n", w.conns, w.count, w.size)
	fmt.Printf("rate      %.0f echoes/s, %.1f MB/s each way\n", rate, rate*float64(w.size)/1e6)
	fmt.Printf("latency   p50 %.1f µs, p90 %.1f µs, p99 %.1f µs, max %.1f µs\n",
		percentile(50), percentile(90), percentile(99), percentile(100))
}

// client sends one message at a time on one connection, and times each echo. A connection's
// callbacks never overlap, so the client needs no lock.
type client struct {
	workload
	conn *qpactor.Conn
	// results is told how the client did, once its connection has ended.
	results chan<- error
	random  *rand.ChaCha8

	message []byte
	// sentAt is when the message was sent. It is zero while no echo is due.
	sentAt     time.Time
	times      []time.Duration
	finishedAt time.Time
}

func newClient(w workload, number int, results chan<- error) *client {
	// Each client sends different bytes, so that an echo on the wrong connection is noticed.
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(number))
	return &client{workload: w, results: results, random: rand.NewChaCha8(seed), message: make([]byte, w.size)}
}

func (cl *client) start() {
	cl.send()
	cl.checkTimeout()
}

func (cl *client) send() {
	_, _ = cl.random.Read(cl.message) // Read never fails.
	cl.sentAt = time.Now()
	if err := cl.conn.Send(cl.message); err != nil {
		cl.conn.Abort(err)
	}
}

func (cl *client) onMessage(c *qpactor.Conn, m qpactor.Message) {
	now := time.Now()
	if cl.sentAt.IsZero() || !bytes.Equal(m.Data, cl.message) {
		c.Abort(fmt.Errorf("echo %d is not what was sent", len(cl.times)+1))
		return
	}
	cl.times = append(cl.times, now.Sub(cl.sentAt))
	cl.sentAt = time.Time{}
	if len(cl.times) < cl.count {
		cl.send()
		return
	}
	cl.finishedAt = now
	_ = c.Close() // OnClose reports any failure.
}

// checkTimeout aborts the connection if an echo is overdue. Otherwise it runs again when the echo
// would be overdue, which costs less than a timer for each message.
func (cl *client) checkTimeout() {
	if cl.sentAt.IsZero() {
		return
	}
	left := cl.timeout - time.Since(cl.sentAt)
	if left <= 0 {
		cl.conn.Abort(fmt.Errorf("echo %d did not come within %v", len(cl.times)+1, cl.timeout))
		return
	}
	cl.conn.AfterFunc(left, cl.checkTimeout)
}

func (cl *client) onClose(_ *qpactor.Conn, err error) {
	if err == nil && len(cl.times) < cl.count {
		err = fmt.Errorf("the server closed the connection after %d of %d echoes", len(cl.times), cl.count)
	}
	cl.results <- err
}
