package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// blockCount is how many blocks a checker keeps in the store.
const blockCount = 4

// checker puts and gets blocks, and compares them.
type checker struct {
	client
	blockSize int
	// Block i has the key keys[i]. The checker puts it from sent[i], and gets it into received[i].
	keys           []key
	sent, received []extent

	bytesMoved int64
	puts, gets int
	// lost counts the blocks that were put again after a restart of the server.
	lost int
	// cutShort counts the calls that were repeated because their connection ended.
	cutShort int
}

// check works the server at address as the options say, and prints the figures.
func check(ctx context.Context, l *loop.Loop, address string, o options) error {
	memory, err := mapMemory(l, 2*blockCount*o.blockSize)
	if err != nil {
		return err
	}
	defer memory.Close()
	calls, err := rpc.NewClient(l, rpc.ClientConfig{Rails: o.rails}, address)
	if err != nil {
		return err
	}
	defer calls.Close()

	c := newChecker(client{calls: calls, memory: memory}, o.blockSize)
	start := time.Now()
	err = c.run(ctx, o.duration)
	if o.rails > 1 {
		stats := calls.Stats()
		fmt.Printf("%d rails at the end; %d connections lost\n", stats.Rails, stats.ConnsLost)
	}
	rate := float64(c.bytesMoved) / 1e6 / time.Since(start).Seconds()
	fmt.Printf("%d puts and %d gets of %d bytes: %.1f MB/s; %d calls cut short, %d lost blocks put again\n",
		c.puts, c.gets, o.blockSize, rate, c.cutShort, c.lost)
	return err
}

func newChecker(cl client, blockSize int) *checker {
	c := &checker{client: cl, blockSize: blockSize}
	slot := func(n int) extent { return extent{offset: n * blockSize, length: blockSize} }
	lastSlot := 2*blockCount - 1
	for i := range blockCount {
		c.keys = append(c.keys, key(rand.Uint64()))
		// Blocks are sent from the even slots, and received into the odd ones in reverse order.
		// A get of many blocks therefore has to scatter them.
		c.sent = append(c.sent, slot(2*i))
		c.received = append(c.received, slot(lastSlot-2*i))
	}
	return c
}

// run fills the store, and then does rounds for the given duration. A round replaces one block and
// verifies another. It does one more round after the time is up, to show that the client is still
// connected.
func (c *checker) run(ctx context.Context, duration time.Duration) error {
	// A round needs longer with large blocks on a slow link.
	const baseTime, timePerMiB = 10 * time.Second, 2 * time.Second
	roundTimeout := baseTime + time.Duration(c.blockSize>>20)*timePerMiB

	fillCtx, cancelFill := context.WithTimeout(ctx, duration+roundTimeout)
	defer cancelFill()
	for i := range blockCount {
		if err := c.renew(fillCtx, i); err != nil {
			return err
		}
	}
	fmt.Println("stored", blockCount, "blocks")

	end := time.Now().Add(duration)
	ctx, cancel := context.WithDeadline(ctx, end.Add(roundTimeout))
	defer cancel()
	for round := 0; ; round++ {
		isLast := time.Now().After(end)
		if err := c.doRound(ctx, round%blockCount, isLast); err != nil {
			return err
		}
		if isLast {
			return nil
		}
	}
}

// doRound replaces block i and verifies another. Once in each cycle through the blocks, and in the
// last round, it also verifies all the blocks in one call.
func (c *checker) doRound(ctx context.Context, i int, isLast bool) error {
	if err := c.renew(ctx, i); err != nil {
		return err
	}
	// Verify the oldest block. The one that was just put would be there even after a restart of the
	// server, and so would hide the restart.
	oldest := (i + 1) % blockCount
	if err := c.verify(ctx, oldest, oldest+1); err != nil {
		return err
	}
	if i == 0 || isLast {
		return c.verify(ctx, 0, blockCount)
	}
	return nil
}

// renew gives block i new contents, and puts it.
func (c *checker) renew(ctx context.Context, i int) error {
	fillRandomly(c.memory.at(c.sent[i]))
	return c.putBlock(ctx, i)
}

// fillRandomly repeats a run of random bytes, which is quicker than making all of them random. The
// run's length is a prime, so bytes that are lost, repeated or moved still show.
func fillRandomly(data []byte) {
	const period = 65521
	var seed [32]byte
	binary.BigEndian.PutUint64(seed[:], rand.Uint64())
	filled := min(len(data), period)
	_, _ = rand.NewChaCha8(seed).Read(data[:filled]) // Read never fails.
	for filled < len(data) {
		filled += copy(data[filled:], data[:filled])
	}
}

func (c *checker) putBlock(ctx context.Context, i int) error {
	err := c.retry(ctx, func() error { return c.put(ctx, c.keys[i], c.sent[i]) })
	if err != nil {
		return err
	}
	c.puts++
	c.bytesMoved += int64(c.blockSize)
	return nil
}

// verify gets the blocks from first up to end in one call, and compares them with what was put.
func (c *checker) verify(ctx context.Context, first, end int) error {
	for i := first; i < end; i++ {
		clear(c.memory.at(c.received[i]))
	}
	if err := c.getBlocks(ctx, first, end); err != nil {
		return err
	}
	for i := first; i < end; i++ {
		if !bytes.Equal(c.memory.at(c.sent[i]), c.memory.at(c.received[i])) {
			return fmt.Errorf("%w in block %x", errWrong, c.keys[i])
		}
		c.gets++
		c.bytesMoved += int64(c.blockSize)
	}
	return nil
}

// getBlocks gets the blocks from first up to end. If the server has lost any, it puts those again
// and starts over.
func (c *checker) getBlocks(ctx context.Context, first, end int) error {
	for {
		err := c.retry(ctx, func() error { return c.getMany(ctx, c.keys[first:end], c.received[first:end]) })
		if !errors.Is(err, errNotFound) {
			return err
		}
		if err := c.restore(ctx); err != nil {
			return err
		}
	}
}

// restore finds the blocks that a restart of the server has lost, and puts them again.
func (c *checker) restore(ctx context.Context) error {
	// A restart would have made the client connect a second time.
	if c.calls.Stats().Sessions == 1 {
		return fmt.Errorf("%w: it has lost a block, and has not restarted", errWrong)
	}
	for i, k := range c.keys {
		err := c.retry(ctx, func() error { return c.get(ctx, k, c.received[i]) })
		if errors.Is(err, errNotFound) {
			c.lost++
			err = c.putBlock(ctx, i)
		}
		if err != nil {
			return err
		}
	}
	fmt.Println("put the lost blocks again")
	return nil
}

// retry makes a call, and repeats it for as long as it is cut short. The server may already have
// run such a call, but a put or a get does no harm if it runs twice.
func (c *checker) retry(ctx context.Context, call func() error) error {
	for {
		err := call()
		if !wasCutShort(err) || ctx.Err() != nil {
			return err
		}
		c.cutShort++
	}
}

// wasCutShort reports whether a call failed after it was sent, and before the server answered it.
func wasCutShort(err error) bool {
	_, callFailed := errors.AsType[*rpc.Error](err)
	_, answered := errors.AsType[*rpc.StatusError](err)
	return callFailed && !answered && rpc.MayHaveRun(err)
}
