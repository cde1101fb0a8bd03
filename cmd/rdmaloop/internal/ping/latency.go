package ping

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Latency sums up the times of Count round trips of Size bytes.
type Latency struct {
	Size  int           `json:"size"`
	Count int           `json:"count"`
	Min   time.Duration `json:"min_ns"`
	P50   time.Duration `json:"p50_ns"`
	P90   time.Duration `json:"p90_ns"`
	P99   time.Duration `json:"p99_ns"`
	P999  time.Duration `json:"p999_ns"`
	Max   time.Duration `json:"max_ns"`
}

// RoundTrips echoes messages of size bytes, one at a time, until it has done count round trips or
// limit has passed. With an error it returns the figures so far, or nil if no echo has come.
func (c *Client) RoundTrips(
	ctx context.Context, size, count int, limit time.Duration, progress progressFunc,
) (*Latency, error) {
	m := &roundTrips{conn: c.conn.Conn, message: echoMessage(size), count: count, limit: limit}
	err := c.measure(ctx, m, progress)
	if len(m.times) == 0 {
		return nil, err
	}
	return summarize(size, m.times), err
}

func echoMessage(size int) []byte {
	// The period is a prime, so bytes that are shifted by a power of two do not match.
	const period = 251
	message := make([]byte, size)
	for i := range message {
		message[i] = byte(i % period)
	}
	message[0] = kindEcho
	return message
}

// roundTrips is the measurement of latency.
type roundTrips struct {
	conn    *qpactor.Conn
	message []byte
	count   int
	limit   time.Duration

	began    time.Time
	lastSent time.Time
	times    []time.Duration
}

func (m *roundTrips) start() error {
	m.began = time.Now()
	return m.send()
}

func (m *roundTrips) send() error {
	// Each message differs from the one before, so that a stale echo is noticed.
	if last := len(m.message) - 1; last > 0 {
		m.message[last]++
	}
	m.lastSent = time.Now()
	return m.conn.Send(m.message)
}

func (m *roundTrips) onReply(reply []byte) (finished bool, err error) {
	now := time.Now()
	if !bytes.Equal(reply, m.message) {
		return false, fmt.Errorf("echo %d differs from what was sent", len(m.times)+1)
	}
	m.times = append(m.times, now.Sub(m.lastSent))
	if len(m.times) == m.count || now.Sub(m.began) >= m.limit {
		return true, nil
	}
	return false, m.send()
}

// onWritable has nothing to do, because one message at a time never fills the send queue.
func (m *roundTrips) onWritable() error { return nil }

// summarize sorts times, which must not be empty, and takes the percentiles by nearest rank.
func summarize(size int, times []time.Duration) *Latency {
	slices.Sort(times)
	perMille := func(n int) time.Duration {
		rank := (len(times)*n + 999) / 1000
		return times[rank-1]
	}
	return &Latency{
		Size:  size,
		Count: len(times),
		Min:   times[0],
		P50:   perMille(500),
		P90:   perMille(900),
		P99:   perMille(990),
		P999:  perMille(999),
		Max:   times[len(times)-1],
	}
}
