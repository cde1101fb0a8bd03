package selftest

import (
	"context"
	"fmt"
	"math/rand/v2"
)

// messageSizes returns the sizes at which a device or the library is likeliest to go wrong.
func messageSizes() []int {
	// The small sizes include every one that a device may send inline.
	const largestSmall = 257
	var sizes []int
	for size := 0; size <= largestSmall; size++ {
		sizes = append(sizes, size)
	}
	// Packets and buffers end at powers of two. These messages end within a byte of one, with or
	// without the library's header.
	const header = 8
	for power := 512; power <= 64<<10; power *= 2 {
		for _, size := range []int{power - header, power} {
			sizes = append(sizes, size-1, size, size+1)
		}
	}
	return append(sizes, 256<<10, 1<<20-1, maxMessageSize)
}

// checkMessages echoes one message at a time, from the smallest size to the largest.
func checkMessages(ctx context.Context, cl *client) (string, error) {
	sizes := messageSizes()
	for _, size := range sizes {
		if err := cl.echo(ctx, echoRequest(size, uint64(size))); err != nil {
			return "", fmt.Errorf("a message of %d bytes, after all smaller ones passed: %w", size, err)
		}
	}
	return fmt.Sprintf("%d sizes from 0 bytes to 4 MiB", len(sizes)), nil
}

// checkBursts fills the queues with messages of mixed sizes, so that the library posts several to
// the device in one call.
func checkBursts(ctx context.Context, cl *client) (string, error) {
	const bursts = 4
	random := rand.New(rand.NewPCG(1, 1))
	for range bursts {
		var sent [maxUnanswered][]byte
		for i := range sent {
			// The size is random below a limit, which is itself a random power of two up to 16 KiB.
			// That makes small messages common too.
			limit := 1 << random.IntN(15)
			sent[i] = echoRequest(random.IntN(limit), random.Uint64())
			if err := cl.conn.SendContext(ctx, sent[i]); err != nil {
				return "", err
			}
		}
		for i, message := range sent {
			if err := cl.expect(ctx, message); err != nil {
				return "", fmt.Errorf("message %d of a burst: %w", i+1, err)
			}
		}
	}
	return fmt.Sprintf("%d of %d mixed messages, in order", bursts, maxUnanswered), nil
}

// checkImmediate sends immediate data with messages and with WRITEs.
func checkImmediate(ctx context.Context, cl *client) (string, error) {
	const immediate = 0x01020384
	r, err := cl.openRegion(ctx)
	if err != nil {
		return "", err
	}
	for _, size := range []int{0, 8, 20000} {
		if err := cl.echoImmediate(ctx, echoRequest(size, 0), immediate); err != nil {
			return "", fmt.Errorf("a message of %d bytes: %w", size, err)
		}
		if err := r.writeImmediate(ctx, size, immediate); err != nil {
			return "", fmt.Errorf("a WRITE of %d bytes: %w", size, err)
		}
	}
	return "with messages and with WRITEs", nil
}

func (cl *client) echoImmediate(ctx context.Context, message []byte, immediate uint32) error {
	if err := cl.conn.SendImmediate(message, immediate); err != nil {
		return err
	}
	m, err := cl.receive(ctx)
	if err != nil {
		return err
	}
	if !m.HasImmediate || m.Immediate != immediate {
		return fmt.Errorf("the immediate data came back as %#x, in place of %#x", m.Immediate, immediate)
	}
	return compare(m.Data, message)
}
