package rpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

var (
	firstSeed = flag.Uint64("model.seed", 1, "the model test's first seed")
	seeds     = flag.Uint64("model.seeds", 0, "how many seeds the model test runs, if not the few that CI does")
)

const (
	callers   = 8
	offerSize = 96 << 10
	// reclaimed is what a caller fills an offer with once it has it back.
	reclaimed = 0xEE
)

// manner is how a handler treats a request.
type manner byte

const (
	replyAtOnce manner = iota
	replyLater
	replyInParts
	fillOffer
	failWithCode
	crash
	awaitCancel
	manners
)

// record is what the model knows of one call. Its number begins the request, and seeds the reply.
type record struct {
	number    int
	manner    manner
	replySize int

	runs, results, returns atomic.Int32
	declaredUnrun          atomic.Bool
}

func (r *record) reply() []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(r.number)), testenv.Pattern(r.number, r.replySize)...)
}

// world is two servers and two clients, on stacks that reorder events and fail.
type world struct {
	t       *testing.T
	stacks  [2]*faulty.Provider
	serving *loop.Loop
	servers [2]*service
	clients [2]*rpc.Client
	offers  *qpactor.Region
	offered []byte
	records []record

	finished, replied atomic.Int32
}

func TestEveryCallGetsExactlyOneResultAndItsOwn(t *testing.T) {
	count := *seeds
	if count == 0 {
		count = uint64(testenv.Scale(6, 1))
	}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			testenv.CheckLeaks(t)
			newWorld(t, seed).run(seed)
		})
	}
}

func anySize(dice *rand.Rand) int { return []int{0, 60, 600, 9000, 70 << 10}[dice.IntN(5)] }

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{t: t, records: make([]record, callers*testenv.Scale(60, 20))}
	dice := rand.New(rand.NewPCG(seed, callers+1))
	for i := range w.records {
		r := &w.records[i]
		r.number, r.manner, r.replySize = i, manner(dice.IntN(int(manners))), anySize(dice)
	}
	var loops [2]*loop.Loop
	for i := range loops {
		stack, name := rig.Faulty(t, faulty.Config{Seed: seed, MaxDelay: time.Millisecond, Garbage: true})
		w.stacks[i], loops[i] = stack, rig.NewLoop(t, loop.Config{Provider: name, Inline: seed>>i&1 == 1})
	}
	w.serving = loops[0]
	for i := range w.servers {
		w.startServer(i, testenv.ListenAddr())
	}
	w.offered, w.offers = ownMemory(t, callers*offerSize, readWrite, loops[1])
	copy(w.offered, bytes.Repeat([]byte{reclaimed}, len(w.offered)))
	config := rpc.ClientConfig{MaxBackoff: 20 * time.Millisecond}
	w.clients[0] = connect(t, loops[1], config, w.servers[0].address, w.servers[1].address)
	w.clients[1] = connect(t, loops[1], config, w.servers[1].address, w.servers[0].address)
	return w
}

func (w *world) startServer(i int, address string) {
	s := newService(w.t, rpc.ServerConfig{
		MaxClientCalls: 3, MaxCalls: 4, MaxClientBytes: 256 << 10, Conn: qpactor.Config{HighWater: 64 << 10}, Logger: zap.NewNop(),
	})
	s.Handle(opOther, w.handle)
	// The kernel's stacks keep a port for a moment after its connections have gone.
	var ln *qpactor.Listener
	var err error
	testenv.Eventually(w.t, func() bool {
		ln, err = s.Listen(w.serving, address)
		return !errors.Is(err, syscall.EADDRINUSE)
	})
	require.NoError(w.t, err)
	s.address, w.servers[i] = ln.Addr().String(), s
}

func (w *world) handle(ctx context.Context, call *rpc.Call) {
	r := &w.records[binary.BigEndian.Uint32(call.Body)]
	r.runs.Add(1)
	assert.True(w.t, bytes.Equal(testenv.Pattern(-r.number, len(call.Body)-4), call.Body[4:]), "the request of call %d", r.number)
	switch r.manner {
	case replyAtOnce:
		_ = call.Reply(r.reply())
	case replyLater:
		time.AfterFunc(time.Duration(r.number%3)*time.Millisecond, func() { _ = call.Reply(r.reply()) })
	case replyInParts:
		reply := r.reply()
		_ = call.ReplyParts([]qpactor.Buffer{qpactor.Bytes(reply[:2]), qpactor.Bytes(reply[2:])}, func() { clear(reply) })
	case fillOffer:
		buffer, err := call.Memory().NewBuffer(call.Offered())
		if err == nil {
			copy(buffer.Bytes(), testenv.Pattern(r.number, call.Offered()))
			time.Sleep(time.Duration(r.number%3) * time.Millisecond)
			err = call.WriteOffer(0, buffer)
			buffer.Release()
		}
		if err != nil {
			_ = call.Fail(err)
		} else {
			_ = call.Reply(r.reply())
		}
	case failWithCode:
		_ = call.Fail(code(rpc.Code(1 + r.number)))
	case crash:
		panic("as the model asked")
	default:
		<-ctx.Done()
		_ = call.Fail(ctx.Err())
	}
}

func (w *world) run(seed uint64) {
	var calling sync.WaitGroup
	for caller := range callers {
		calling.Go(func() {
			dice := rand.New(rand.NewPCG(seed, uint64(caller)))
			for number := caller; number < len(w.records); number += callers {
				w.call(dice, caller, number)
				w.finished.Add(1)
			}
		})
	}
	// Troubles come by the count of calls, so that a slow machine has as many.
	dice := rand.New(rand.NewPCG(seed, callers))
	for due := 10; due < len(w.records); due += 10 + dice.IntN(50) {
		testenv.Eventually(w.t, func() bool { return int(w.finished.Load()) >= due })
		w.trouble(dice)
	}
	calling.Wait()
	w.settle()
}

func (w *world) trouble(dice *rand.Rand) {
	i := dice.IntN(2)
	switch dice.IntN(5) {
	case 0:
		assert.NoError(w.t, w.servers[i].Shutdown(testenv.Context(w.t)))
		w.startServer(i, w.servers[i].address)
	case 1:
		assert.NoError(w.t, w.servers[i].Close())
		w.startServer(i, w.servers[i].address)
	case 2:
		w.stacks[i].FailNth(faulty.PostSend, 1+dice.IntN(8), syscall.EIO)
	case 3:
		w.stacks[i].BreakSRQs()
	default:
		w.stacks[i].BreakCQs()
	}
}

func (w *world) call(dice *rand.Rand, caller, number int) {
	r := &w.records[number]
	returned, offer := make(chan bool, 2), w.offered[caller*offerSize:][:offerSize]
	request := rpc.Request{
		Method: opOther, Body: append(binary.BigEndian.AppendUint32(nil, uint32(number)), testenv.Pattern(-number, anySize(dice))...),
		Returned: func() { r.returns.Add(1); returned <- true },
	}
	if r.manner == fillOffer {
		offer = offer[:[]int{100, offerSize}[dice.IntN(2)]]
		request.Offer = []qpactor.Buffer{w.offers.Buffer(caller*offerSize, 50), w.offers.Buffer(caller*offerSize+50, len(offer)-50)}
	}

	limit := testenv.Context(w.t)
	ctx, cancel := context.WithCancel(limit)
	defer cancel()
	patience := time.Duration(dice.IntN(testenv.Scale(4000, 100000))) * time.Microsecond
	switch how := dice.IntN(8); {
	case how == 0:
		ctx, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	case how == 1 || r.manner == awaitCancel:
		defer time.AfterFunc(patience, cancel).Stop()
	}
	w.checkReclaimed(offer)

	result, client := make(chan outcome, 2), w.clients[caller%2]
	done := func(reply []byte, err error) { r.results.Add(1); result <- outcome{reply, err} }
	if dice.IntN(2) == 0 {
		done(client.Do(ctx, request))
	} else {
		assert.NoError(w.t, client.Go(ctx, request, done))
	}
	got := <-result
	clear(request.Body)
	assert.NoError(w.t, limit.Err(), "call %d hung", number)
	w.judge(ctx, r, got)
	if r.manner == fillOffer {
		<-returned
		assert.True(w.t, got.err != nil || bytes.Equal(testenv.Pattern(number, len(offer)), offer), "the offer of call %d", number)
		copy(offer, bytes.Repeat([]byte{reclaimed}, len(offer)))
	}
}

func (w *world) checkReclaimed(offer []byte) {
	assert.Equal(w.t, len(offer), bytes.Count(offer, []byte{reclaimed}), "an offer was written after it had been returned")
}

func (w *world) judge(ctx context.Context, r *record, got outcome) {
	if got.err == nil {
		w.replied.Add(1)
		assert.True(w.t, r.manner <= fillOffer && bytes.Equal(r.reply(), got.reply), "the reply of call %d", r.number)
		assert.EqualValues(w.t, 1, r.runs.Load(), "call %d", r.number)
		return
	}
	r.declaredUnrun.Store(!rpc.MayHaveRun(got.err))
	assert.NotErrorIs(w.t, got.err, qpactor.ErrProtocol)
	deadline, _ := ctx.Deadline()
	assert.False(w.t, !rpc.MayHaveRun(got.err) && ctx.Err() == nil && time.Now().Before(deadline),
		"call %d was unstarted, and not sent again: %v", r.number, got.err)
	if status, ok := errors.AsType[*rpc.StatusError](got.err); ok && status.Code > 0 && status.Code < rpc.CodeNoMethod {
		assert.EqualValues(w.t, 1+r.number, status.Code, "another call's failure")
	}
}

// settle checks that all is well again once the troubles stop, and then what each call came to.
func (w *world) settle() {
	for _, stack := range w.stacks {
		stack.SetHook(nil)
	}
	for _, client := range w.clients {
		testenv.Eventually(w.t, func() bool {
			_, err := client.Call(testenv.Context(w.t), opEcho, nil)
			return err == nil && client.Stats().InFlight == 0
		})
	}
	for _, server := range w.servers {
		require.NoError(w.t, server.Shutdown(testenv.Context(w.t)))
		stats := server.Stats()
		assert.Zero(w.t, int64(stats.Clients+stats.InFlight)+stats.RequestBytes+stats.ReplyBytes, "%+v", stats)
	}
	w.checkReclaimed(w.offered)
	for i := range w.records {
		r := &w.records[i]
		if r.returns.Load() == 0 {
			testenv.Eventually(w.t, func() bool { return r.returns.Load() > 0 }, "Returned of call %d", i)
		}
		assert.Equal(w.t, [2]int32{1, 1}, [2]int32{r.results.Load(), r.returns.Load()}, "results and returns of call %d", i)
		if runs := r.runs.Load(); runs > 1 || runs > 0 && r.declaredUnrun.Load() {
			w.t.Errorf("call %d ran %d times; declared not run: %v", i, runs, r.declaredUnrun.Load())
		}
	}
	assert.Positive(w.t, w.replied.Load())
	w.t.Logf("%d of %d calls had replies; clients: %+v, %+v", w.replied.Load(), len(w.records), w.clients[0].Stats(), w.clients[1].Stats())
}
