package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// blocks is how many a client keeps in the store.
const blocks = 4

var errWrong = errors.New("the store gave wrong bytes")

// checker holds each block twice: as it was put, and as it came back.
type checker struct {
	client
	keys       []key
	sent, seen []extent

	moved          int64
	puts, gets     int
	lost, cutShort int
}

func check(ctx context.Context, l *loop.Loop, address string, size int, length time.Duration) error {
	memory, err := mapMemory(l, 2*blocks*size)
	if err != nil {
		return err
	}
	defer memory.Close()
	calls, err := rpc.NewClient(l, rpc.ClientConfig{}, address)
	if err != nil {
		return err
	}
	defer calls.Close()

	c := &checker{client: client{calls, memory}}
	for i := range blocks {
		c.keys = append(c.keys, key(rand.Uint64()))
		// The copies lie apart and in reverse, so that getting many scatters them.
		c.sent, c.seen = append(c.sent, extent{2 * i * size, size}), append(c.seen, extent{(2*(blocks-i) - 1) * size, size})
	}
	start := time.Now()
	err = c.run(ctx, length)
	fmt.Printf("%d puts and %d gets of %d bytes: %.1f MB/s; %d calls cut short, %d lost blocks put again\n",
		c.puts, c.gets, size, float64(c.moved)/1e6/time.Since(start).Seconds(), c.cutShort, c.lost)
	return err
}

// run fills the store, works for length, and then does one last round, which shows that the client is connected.
func (c *checker) run(ctx context.Context, length time.Duration) error {
	// Large blocks on a slow link need longer for a round.
	allowance := patience + time.Duration(c.sent[0].length>>20)*2*time.Second
	filling, cancel := context.WithTimeout(ctx, length+allowance)
	defer cancel()
	for i := range blocks {
		if err := c.renew(filling, i); err != nil {
			return err
		}
	}
	fmt.Println("stored", blocks, "blocks")
	end := time.Now().Add(length)
	ctx, cancel = context.WithDeadline(ctx, end.Add(allowance))
	defer cancel()
	for round, last := 0, false; !last; round++ {
		last = time.Now().After(end)
		i := round % blocks
		err := c.renew(ctx, i)
		if oldest := (i + 1) % blocks; err == nil {
			// The block that was just put would survive any restart, and so hide it.
			err = c.verify(ctx, oldest, oldest+1)
		}
		if err == nil && (i == 0 || last) {
			err = c.verify(ctx, 0, blocks)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// renew gives a block new contents.
func (c *checker) renew(ctx context.Context, i int) error {
	var seed [32]byte
	key(rand.Uint64()).appendTo(seed[:0])
	// A prime period shows bytes that are lost, repeated or moved, and is quick to make.
	const period = 65521
	block := c.memory.at(c.sent[i])
	filled, _ := rand.NewChaCha8(seed).Read(block[:min(len(block), period)])
	for filled < len(block) {
		filled += copy(block[filled:], block[:filled])
	}
	return c.store(ctx, i)
}

func (c *checker) store(ctx context.Context, i int) error {
	err := c.insist(ctx, func() error { return c.put(ctx, c.keys[i], c.sent[i]) })
	if err == nil {
		c.puts++
		c.moved += int64(c.sent[i].length)
	}
	return err
}

// verify gets the blocks from first up to end in one call, and compares them with what was put.
func (c *checker) verify(ctx context.Context, first, end int) error {
	for i := first; i < end; i++ {
		clear(c.memory.at(c.seen[i]))
	}
	get := func() error { return c.getMany(ctx, c.keys[first:end], c.seen[first:end]) }
	err := c.insist(ctx, get)
	for ; errors.Is(err, errNotFound); err = c.insist(ctx, get) {
		if err := c.restore(ctx); err != nil {
			return err
		}
	}
	if err != nil {
		return err
	}
	for i := first; i < end; i++ {
		if !bytes.Equal(c.memory.at(c.sent[i]), c.memory.at(c.seen[i])) {
			return fmt.Errorf("%w in block %x", errWrong, c.keys[i])
		}
		c.gets++
		c.moved += int64(c.seen[i].length)
	}
	return nil
}

// restore puts again the blocks that a restart has lost.
func (c *checker) restore(ctx context.Context) error {
	if c.calls.Stats().Sessions == 1 {
		return fmt.Errorf("%w: it has lost a block, and has not restarted", errWrong)
	}
	for i, k := range c.keys {
		err := c.insist(ctx, func() error { return c.get(ctx, k, c.seen[i]) })
		if errors.Is(err, errNotFound) {
			c.lost++
			err = c.store(ctx, i)
		}
		if err != nil {
			return err
		}
	}
	fmt.Println("put the lost blocks again")
	return nil
}

// insist repeats a call whose connection ended under it. Puts and gets do no harm if they run twice.
func (c *checker) insist(ctx context.Context, call func() error) error {
	for {
		err := call()
		_, answered := errors.AsType[*rpc.StatusError](err)
		if _, failed := errors.AsType[*rpc.Error](err); !failed || answered || !rpc.MayHaveRun(err) || ctx.Err() != nil {
			return err
		}
		c.cutShort++
	}
}
