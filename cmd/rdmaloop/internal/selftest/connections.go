package selftest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func checkConnect(ctx context.Context, s *session) (string, error) {
	answer, err := s.ask(ctx, askPeer)
	if err != nil {
		return "", err
	}
	var peer Peer
	if err := json.Unmarshal(answer, &peer); err != nil {
		return "", fmt.Errorf("%w: %w", errNotSelftest, err)
	}
	local := describe(s.conn)
	s.report.Local, s.report.Peer = &local, &peer
	// The later checks need not search a name's addresses again.
	s.Address = s.conn.RemoteAddr().String()
	return fmt.Sprintf("%s to %.40q at %s", local.Device, peer.Device, s.Address), nil
}

func checkReject(ctx context.Context, s *session) (string, error) {
	c, err := qpactor.Dial(ctx, s.loop, s.Address, s.config([]byte("a stranger")), qpactor.Handler{})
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

// inParallel makes count calls, a few dozen at a time, and returns the first failure.
func inParallel(ctx context.Context, count int, call func(i int) error) error {
	const width = 32
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	failures := make([]error, width)
	var workers sync.WaitGroup
	for first := range width {
		workers.Go(func() {
			for i := first; i < count && failures[first] == nil; i += width {
				if failures[first] = context.Cause(ctx); failures[first] != nil {
					return
				}
				if err := call(i); err != nil {
					failures[first] = err
					fail(fmt.Errorf("number %d of %d: %w", i+1, count, err))
				}
			}
		})
	}
	workers.Wait()
	if errors.Join(failures...) != nil {
		return context.Cause(ctx)
	}
	return nil
}

func checkConnections(ctx context.Context, s *session) (string, error) {
	const rounds, size = 4, 3000
	all := make([]*session, s.Connections)
	var shortage atomic.Pointer[error]
	defer func() {
		for _, other := range all {
			if other != nil {
				other.abort()
			}
		}
	}()
	if err := inParallel(ctx, len(all), func(i int) (err error) {
		// A NIC's rings can fill an ordinary limit with a hundred connections, which is no fault of the device.
		if all[i], err = s.dial(ctx); lacksMemory(err) {
			shortage.Store(&err)
			return nil
		}
		return err
	}); err != nil {
		return "", err
	}
	if all = slices.DeleteFunc(all, func(other *session) bool { return other == nil }); len(all) == 0 {
		return "", *shortage.Load()
	}
	detail := fmt.Sprintf("%d at once, each with its own bytes", len(all))
	if len(all) < s.Connections {
		detail += fmt.Sprintf("; for %d, raise the locked-memory limit (ulimit -l)", s.Connections)
	}
	// All send before any answer is read, so that all are busy at once.
	for round := range rounds {
		message := func(i int) []byte { return echoRequest(size, uint64(i*rounds+round)) }
		if err := inParallel(ctx, len(all), func(i int) error { return all[i].conn.SendContext(ctx, message(i)) }); err != nil {
			return "", err
		}
		if err := inParallel(ctx, len(all), func(i int) error { return all[i].expect(ctx, message(i)) }); err != nil {
			return "", err
		}
	}
	if err := inParallel(ctx, len(all), func(i int) error { return all[i].close(ctx) }); err != nil {
		return "", err
	}
	_, err := s.awaitTally(ctx, len(all), 0, s.Connections-len(all))
	return detail, err
}

// lacksMemory reports whether a dial failed for want of registered memory, at either end.
func lacksMemory(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, qpactor.ErrOverloaded) && strings.Contains(err.Error(), "registered memory")
}

func checkTeardown(ctx context.Context, s *session) (string, error) {
	const each = 4
	ways := []func(*session) error{
		func(other *session) error { return other.close(ctx) },
		func(other *session) error {
			if err := other.conn.Send([]byte{byte(askClose)}); err != nil {
				return err
			}
			return other.ending(ctx)
		},
		func(other *session) error {
			for i := range uint64(8) {
				if err := other.conn.Send(echoRequest(16<<10, i)); err != nil {
					return err
				}
			}
			other.abort()
			if err := other.ending(ctx); !errors.Is(err, qpactor.ErrAborted) {
				return errors.Join(errors.New("an abort did not end the connection"), err)
			}
			return nil
		},
	}
	for i := range each * len(ways) {
		other, err := s.dial(ctx)
		if err != nil {
			return "", err
		}
		if err = other.echo(ctx, echoRequest(1, 0)); err == nil {
			err = ways[i%len(ways)](other)
		}
		if other.abort(); err != nil {
			return "", err
		}
	}
	// An abort under traffic races the device's own errors, so its cause is shown and not judged.
	detail := "closes from each end, and aborts under traffic"
	got, err := s.awaitTally(ctx, 2*each, each, 0)
	if got.Surprise != "" {
		detail += fmt.Sprintf("; the server saw an abort as %.300q", got.Surprise)
	}
	return detail, err
}

// awaitTally waits until the server has seen every connection but this one end, and compares how
// they did. It may also count as broken the dials that it took and then had to refuse.
func (s *session) awaitTally(ctx context.Context, clean, broken, refused int) (got tally, err error) {
	for ; ; time.Sleep(10 * time.Millisecond) {
		answer, err := s.ask(ctx, askTally)
		if err == nil {
			err = json.Unmarshal(answer, &got)
		}
		switch {
		case err != nil:
			return got, fmt.Errorf("wait for the server to see the connections end (%d left): %w", max(got.Open-1, 0), err)
		case got.Open > 1:
		case got.Clean != clean || got.Broken < broken || got.Broken > broken+refused:
			return got, fmt.Errorf("the server saw %d clean ends and %d failures, in place of %d and %d", got.Clean, got.Broken, clean, broken)
		default:
			return got, nil
		}
	}
}
