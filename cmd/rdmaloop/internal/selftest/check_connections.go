package selftest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// checkConnect learns what the devices at both ends are, and records them in the report.
func checkConnect(ctx context.Context, cl *client) (string, error) {
	answer, err := cl.ask(ctx, askPeer)
	if err != nil {
		return "", err
	}
	var peer Peer
	if err := json.Unmarshal(answer, &peer); err != nil {
		return "", fmt.Errorf("%w: %w", service.WrongServer(), err)
	}
	local := describeLocal(cl.conn.Conn)
	cl.run.report.Local = &local
	cl.run.report.Peer = &peer
	// The later checks dial the address that answered, and need not try all of a name's addresses.
	cl.run.Address = cl.conn.RemoteAddr().String()
	return fmt.Sprintf("%s to %.40q at %s", local.Device, peer.Device, cl.run.Address), nil
}

// checkReject dials with private data that the server refuses, and compares the server's reason.
func checkReject(ctx context.Context, cl *client) (string, error) {
	config := cl.run.connConfig([]byte("a stranger"))
	config.HandshakeTimeout = -1 // The check's own timeout limits the dial.
	c, err := qpactor.Dial(ctx, cl.run.loop, cl.run.Address, config, qpactor.Handler{})
	if err == nil {
		c.Abort(nil)
		return "", errors.New("a request that the server should reject was accepted")
	}
	rejection, ok := errors.AsType[*cmevents.RejectError](err)
	if !ok {
		return "", fmt.Errorf("in place of a rejection: %w", err)
	}
	if err := compare(rejection.PrivateData, []byte(refusal)); err != nil {
		return "", fmt.Errorf("the rejection's private data: %w", err)
	}
	return "with its private data", nil
}

// checkConnections holds many connections, keeps all of them busy, and closes them.
func checkConnections(ctx context.Context, cl *client) (string, error) {
	wanted := cl.run.Connections
	all, err := cl.run.dialMany(ctx, wanted)
	defer func() {
		for _, other := range all {
			other.abort()
		}
	}()
	if err != nil {
		return "", err
	}
	if err := echoOnAll(ctx, all); err != nil {
		return "", err
	}
	err = inParallel(ctx, len(all), func(i int) error { return all[i].close(ctx) })
	if err != nil {
		return "", err
	}
	got, err := cl.awaitTally(ctx)
	if err != nil {
		return "", err
	}
	if err := got.compare(expectedEnds{clean: len(all), failedDials: wanted - len(all)}); err != nil {
		return "", err
	}
	detail := fmt.Sprintf("%d at once, each with its own bytes", len(all))
	if len(all) < wanted {
		detail += fmt.Sprintf("; for %d, raise the locked-memory limit (ulimit -l)", wanted)
	}
	return detail, nil
}

// dialMany makes up to count connections, and returns those that it made, even with an error. The
// memory that a NIC pins for queues can fill an ordinary locked-memory limit with a hundred
// connections. That is no fault of the device, so a lack of memory is an error only if it allows no
// connection at all.
func (r *runner) dialMany(ctx context.Context, count int) ([]*client, error) {
	all := make([]*client, count)
	var memoryErr atomic.Pointer[error]
	err := inParallel(ctx, count, func(i int) error {
		cl, err := r.dial(ctx)
		if lacksMemory(err) {
			memoryErr.Store(&err)
			return nil
		}
		all[i] = cl
		return err
	})
	all = slices.DeleteFunc(all, func(cl *client) bool { return cl == nil })
	if err == nil && len(all) == 0 {
		return nil, *memoryErr.Load()
	}
	return all, err
}

// lacksMemory reports whether a dial failed for want of registered memory, at either end.
func lacksMemory(err error) bool {
	if errors.Is(err, qpactor.ErrOverloaded) && strings.Contains(err.Error(), "registered memory") {
		return true
	}
	return errors.Is(err, syscall.ENOMEM)
}

// echoOnAll echoes different bytes on each connection. In each round all of the connections send
// before any of them reads its answer, so that all are busy at once.
func echoOnAll(ctx context.Context, all []*client) error {
	const rounds, size = 4, 3000
	for round := range rounds {
		message := func(i int) []byte { return echoRequest(size, uint64(i*rounds+round)) }
		send := func(i int) error { return all[i].conn.SendContext(ctx, message(i)) }
		expect := func(i int) error { return all[i].expect(ctx, message(i)) }
		if err := inParallel(ctx, len(all), send); err != nil {
			return err
		}
		if err := inParallel(ctx, len(all), expect); err != nil {
			return err
		}
	}
	return nil
}

// checkTeardown ends connections in three ways, and checks that the server tells the graceful
// closes from the aborts.
func checkTeardown(ctx context.Context, cl *client) (string, error) {
	const rounds = 4
	endings := []endFunc{closeFromClient, closeFromServer, abortUnderTraffic}
	for range rounds {
		for _, end := range endings {
			if err := cl.run.dialAndEnd(ctx, end); err != nil {
				return "", err
			}
		}
	}
	got, err := cl.awaitTally(ctx)
	if err != nil {
		return "", err
	}
	if err := got.compare(expectedEnds{clean: 2 * rounds, broken: rounds}); err != nil {
		return "", err
	}
	detail := "closes from each end, and aborts under traffic"
	// An abort under traffic races with the device's own errors. The server may therefore see
	// another cause than a reset, which is worth showing but is no failure.
	if got.OtherCause != "" {
		detail += fmt.Sprintf("; the server saw an abort as %.300q", got.OtherCause)
	}
	return detail, nil
}

// endFunc ends a connection in one way, and checks that the client sees it end in that way.
type endFunc func(context.Context, *client) error

func (r *runner) dialAndEnd(ctx context.Context, end endFunc) error {
	cl, err := r.dial(ctx)
	if err != nil {
		return err
	}
	defer cl.abort()
	if err := cl.echo(ctx, echoRequest(1, 0)); err != nil {
		return err
	}
	return end(ctx, cl)
}

func closeFromClient(ctx context.Context, cl *client) error {
	return cl.close(ctx)
}

func closeFromServer(ctx context.Context, cl *client) error {
	if err := cl.conn.Send([]byte{byte(askClose)}); err != nil {
		return err
	}
	return cl.conn.Wait(ctx)
}

func abortUnderTraffic(ctx context.Context, cl *client) error {
	const messages, size = 8, 16 << 10
	for seed := range uint64(messages) {
		if err := cl.conn.Send(echoRequest(size, seed)); err != nil {
			return err
		}
	}
	cl.abort()
	if err := cl.conn.Wait(ctx); !errors.Is(err, qpactor.ErrAborted) {
		return errors.Join(errors.New("an abort did not end the connection"), err)
	}
	return nil
}

// awaitTally returns the server's count of how the check's connections ended, once all but cl have
// ended there.
func (cl *client) awaitTally(ctx context.Context) (tally, error) {
	const pollInterval = 10 * time.Millisecond
	var got tally
	for {
		answer, err := cl.ask(ctx, askTally)
		if err == nil {
			err = json.Unmarshal(answer, &got)
		}
		others := max(got.Open-1, 0)
		if err != nil {
			return got, fmt.Errorf("wait for the server to see the connections end (%d left): %w", others, err)
		}
		if others == 0 {
			return got, nil
		}
		time.Sleep(pollInterval)
	}
}

// expectedEnds says how a check's connections should have ended, and how many of its dials failed.
type expectedEnds struct{ clean, broken, failedDials int }

// compare checks that the server saw the expected numbers of clean and broken ends. It allows one
// more broken end for each failed dial, because the server may have accepted the dial before it ran
// out of memory.
func (t tally) compare(want expectedEnds) error {
	if t.Clean == want.clean && t.Broken >= want.broken && t.Broken <= want.broken+want.failedDials {
		return nil
	}
	return fmt.Errorf("the server saw %d clean ends and %d failures, in place of %d and %d",
		t.Clean, t.Broken, want.clean, want.broken)
}
