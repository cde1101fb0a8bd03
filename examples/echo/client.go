package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	defaultTimeout = 10 * time.Second
	maxSize        = 64 << 20
	// maxEchoes bounds the memory for timings, each of which is kept.
	maxEchoes = 100_000_000
)

// load is what the client sends.
type load struct {
	conns, count, size int
	timeout            time.Duration
}

func (ld load) check() error {
	switch {
	case ld.conns < 1 || ld.count < 1 || ld.count > maxEchoes/ld.conns:
		return fmt.Errorf("-conns and -count must be at least 1, and their product at most %d", maxEchoes)
	case ld.size < 0 || ld.size > maxSize:
		return fmt.Errorf("-size must be from 0 to %d", maxSize)
	case ld.timeout <= 0:
		return errors.New("-timeout must be more than 0")
	default:
		return nil
	}
}

// measure dials every connection, lets them all run at once, and prints the figures.
func (ld load) measure(l *loop.Loop, address string, config qpactor.Config) error {
	results := make(chan error, ld.conns)
	var clients []*client
	for i := range ld.conns {
		cl := &client{load: ld, message: make([]byte, ld.size), random: rand.NewChaCha8([32]byte{byte(i), byte(i >> 8), byte(i >> 16)})}
		conn, err := qpactor.Dial(context.Background(), l, address, config, qpactor.Handler{
			OnMessage: cl.receive,
			OnClose:   func(_ *qpactor.Conn, err error) { results <- cl.result(err) },
		})
		if err != nil {
			return err
		}
		cl.conn, clients = conn, append(clients, cl)
	}

	start := time.Now()
	for _, cl := range clients {
		// This fails only on a connection that has ended, whose OnClose says why.
		_ = cl.conn.Do(func() { cl.send(cl.conn); cl.watch(cl.conn) })
	}
	for range clients {
		if err := <-results; err != nil {
			return err
		}
	}

	var times []time.Duration
	var elapsed time.Duration
	for _, cl := range clients {
		times, elapsed = append(times, cl.times...), max(elapsed, cl.finished.Sub(start))
	}
	ld.report(address, times, elapsed)
	return nil
}

func (ld load) report(address string, times []time.Duration, elapsed time.Duration) {
	slices.Sort(times)
	percentile := func(p int) float64 { return times[(len(times)*p+99)/100-1].Seconds() * 1e6 }
	rate := float64(len(times)) / elapsed.Seconds()
	fmt.Printf("server    %s\n", address)
	fmt.Printf("echoes    %d × %d of %d bytes, all correct\n", ld.conns, ld.count, ld.size)
	fmt.Printf("rate      %.0f echoes/s, %.1f MB/s each way\n", rate, rate*float64(ld.size)/1e6)
	fmt.Printf("latency   p50 %.1f µs, p90 %.1f µs, p99 %.1f µs, max %.1f µs\n", percentile(50), percentile(90), percentile(99), percentile(100))
}

// client is one connection's state. Its callbacks never overlap, so it needs no lock.
type client struct {
	load
	conn           *qpactor.Conn
	random         *rand.ChaCha8
	message        []byte
	sent, finished time.Time
	times          []time.Duration
}

func (cl *client) send(c *qpactor.Conn) {
	_, _ = cl.random.Read(cl.message) // It never fails.
	cl.sent = time.Now()
	if err := c.Send(cl.message); err != nil {
		c.Abort(err)
	}
}

func (cl *client) receive(c *qpactor.Conn, m qpactor.Message) {
	now := time.Now()
	if cl.sent.IsZero() || !bytes.Equal(m.Data, cl.message) {
		c.Abort(fmt.Errorf("echo %d is not what was sent", len(cl.times)+1))
		return
	}
	cl.times, cl.sent = append(cl.times, now.Sub(cl.sent)), time.Time{}
	if len(cl.times) < cl.count {
		cl.send(c)
		return
	}
	cl.finished = now
	_ = c.Close() // OnClose tells how it went.
}

// watch ends the connection once an echo is overdue. It spares each message a timer of its own.
func (cl *client) watch(c *qpactor.Conn) {
	if cl.sent.IsZero() {
		return
	}
	if left := cl.timeout - time.Since(cl.sent); left > 0 {
		c.AfterFunc(left, func() { cl.watch(c) })
	} else {
		c.Abort(fmt.Errorf("echo %d did not come within %v", len(cl.times)+1, cl.timeout))
	}
}

func (cl *client) result(err error) error {
	if err == nil && len(cl.times) < cl.count {
		return fmt.Errorf("the server closed the connection after %d of %d echoes", len(cl.times), cl.count)
	}
	return err
}
