package selftest

import (
	"context"
	"fmt"
	"math/rand/v2"
)

// messageSizes has every size that a device may send inline, those that with or without the
// library's header end around a power of two, as packets and buffers do, and a few large ones.
func messageSizes() (sizes []int) {
	for size := range 258 {
		sizes = append(sizes, size)
	}
	for power := 512; power <= 64<<10; power *= 2 {
		sizes = append(sizes, power-9, power-8, power-7, power-1, power, power+1)
	}
	return append(sizes, 256<<10, 1<<20-1, largestMessage)
}

func checkMessages(ctx context.Context, s *session) (string, error) {
	sizes := messageSizes()
	for _, size := range sizes {
		if err := s.echo(ctx, echoRequest(size, uint64(size))); err != nil {
			return "", fmt.Errorf("a message of %d bytes, after all smaller ones passed: %w", size, err)
		}
	}
	return fmt.Sprintf("%d sizes from 0 bytes to 4 MiB", len(sizes)), nil
}

// checkBursts fills the queues with mixed sizes, which a device gets as chains of requests.
func checkBursts(ctx context.Context, s *session) (string, error) {
	const bursts = 4
	random := rand.New(rand.NewPCG(1, 1))
	for range bursts {
		var sent [window][]byte
		for i := range sent {
			sent[i] = echoRequest(random.IntN(1<<random.IntN(15)), random.Uint64())
			if err := s.conn.SendContext(ctx, sent[i]); err != nil {
				return "", err
			}
		}
		for i, message := range sent {
			if err := s.expect(ctx, message); err != nil {
				return "", fmt.Errorf("message %d of a burst: %w", i+1, err)
			}
		}
	}
	return fmt.Sprintf("%d of %d mixed messages, in order", bursts, window), nil
}
