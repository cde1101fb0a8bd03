package ping

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Throughput describes a one-way stream of messages of Size bytes.
type Throughput struct {
	Size           int           `json:"size"`
	Bytes          uint64        `json:"bytes"`
	Took           time.Duration `json:"took_ns"`
	BytesPerSecond float64       `json:"bytes_per_second"`
}

// stream sends messages of size bytes until limit has passed. It stops the clock only when the
// server has confirmed every byte.
func (c *Client) stream(
	ctx context.Context, size int, limit time.Duration, progress progressFunc,
) (*Throughput, error) {
	m := &stream{conn: c.conn.Conn, message: bytes.Repeat([]byte{kindStream}, size), limit: limit}
	if err := c.measure(ctx, m, progress); err != nil {
		return nil, err
	}
	rate := float64(m.sent) / m.took.Seconds()
	return &Throughput{Size: size, Bytes: m.sent, Took: m.took, BytesPerSecond: rate}, nil
}

// stream is the measurement of throughput.
type stream struct {
	conn    *qpactor.Conn
	message []byte
	limit   time.Duration

	began      time.Time
	sent       uint64
	askedTotal bool
	took       time.Duration
}

func (m *stream) start() error {
	m.began = time.Now()
	return m.onWritable()
}

func (m *stream) onWritable() error {
	if m.askedTotal {
		return nil
	}
	err := m.fill()
	if errors.Is(err, qpactor.ErrWouldBlock) {
		return nil // OnWritable comes when there is room again.
	}
	return err
}

// fill sends until the queue is full or the time is up, and once the time is up asks for the
// server's total. It sends at least one message, however short the time is.
func (m *stream) fill() error {
	for m.sent == 0 || time.Since(m.began) < m.limit {
		if err := m.conn.Send(m.message); err != nil {
			return err
		}
		m.sent += uint64(len(m.message))
	}
	if err := m.conn.Send([]byte{kindTotal}); err != nil {
		return err
	}
	m.askedTotal = true
	return nil
}

func (m *stream) onReply(reply []byte) (finished bool, err error) {
	m.took = time.Since(m.began)
	if !bytes.Equal(reply, encodeTotal(m.sent)) {
		return false, fmt.Errorf("the server did not confirm the %d bytes that were sent", m.sent)
	}
	return true, nil
}
