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
	callers = 8
	// slotSize is the memory in which one caller's offers lie. A last slot is for those to the keeper.
	slotSize = 3 * 96 << 10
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
	// The rest give no answer until the caller has given up.
	awaitCancel
	neverAnswer
	returnWithContext
	answerTooLate
	manners
)

// record is what the model knows of one call. Its number begins the request, and seeds the reply.
type record struct {
	number    int
	manner    manner
	replySize int
	// With fillOffer the handler reads the offer, and writes the bytes from one offset to the other.
	offer    shape
	from, to int
	// onStart, if set, runs as the handler begins.
	onStart atomic.Pointer[context.CancelFunc]

	runs, results, returns atomic.Int32
	declaredUnrun          atomic.Bool
}

func (r *record) reply() []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(r.number)), testenv.Pattern(r.number, r.replySize)...)
}

// world is two servers and some clients, on stacks that reorder events and fail.
type world struct {
	t       *testing.T
	stacks  [2]*faulty.Provider
	serving *loop.Loop
	servers [2]*service
	clients []*modelClient
	// losesOnlyRails is set if the only trouble is the loss of single connections, which all its
	// clients must hide.
	losesOnlyRails bool
	sessions       sessionLog
	// keeper is a third server, which uses its descriptors after it has answered. It has a client of its own.
	keeper       *keeper
	keeperClient *rpc.Client
	offers       *qpactor.Region
	offered      []byte
	records      []record

	// rails is how many rails a session can have.
	rails int

	finished, replied atomic.Int32
	// carried counts the calls that came over the carrier under test.
	carried atomic.Int32
	// late counts the goroutines that answer after the library has.
	late sync.WaitGroup
}

func TestEveryCallGetsExactlyOneResultAndItsOwn(t *testing.T) {
	count := *seeds
	if count == 0 {
		count = uint64(testenv.Scale(6, 2))
	}
	testenv.EachCarrier(t, func(t *testing.T) {
		for seed := *firstSeed; seed < *firstSeed+count; seed++ {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				testenv.CheckLeaks(t)
				w := newWorld(t, seed)
				w.run(seed)
				assert.Positive(t, w.carried.Load(), "no call came over %v", testenv.Carrier())
			})
		}
	})
}

func anySize(dice *rand.Rand) int { return []int{0, 60, 600, 9000, 70 << 10}[dice.IntN(5)] }

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{t: t, records: make([]record, callers*testenv.Scale(60, 20)), losesOnlyRails: seed%3 == 2}
	dice := rand.New(rand.NewPCG(seed, callers+1))
	for i := range w.records {
		r := &w.records[i]
		r.number, r.manner, r.replySize = i, manner(dice.IntN(int(manners))), anySize(dice)
		r.offer = shapes[dice.IntN(len(shapes))]
		r.to = r.offer.offered()
		if dice.IntN(3) > 0 {
			r.from = dice.IntN(r.to)
			r.to = r.from + dice.IntN(r.to-r.from)
		}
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
	w.offered, w.offers = ownMemory(t, (callers+1)*slotSize, []qpactor.Rights{0, readWrite}[seed/2%2], loops[1])
	copy(w.offered, bytes.Repeat([]byte{reclaimed}, len(w.offered)))
	config := rpc.ClientConfig{MaxBackoff: 20 * time.Millisecond}
	for i := range 4 {
		own := config
		own.Spread = i&1 == 1
		if i >= 2 || w.losesOnlyRails {
			own.Rails = 2
		}
		w.connect(loops[1], own, w.servers[i/2].address, w.servers[1-i/2].address)
	}
	w.keeper = newKeeper(t, loops[1])
	w.keeperClient = connect(t, loops[1], config, w.keeper.address)
	return w
}

func (w *world) startServer(i int, address string) {
	s := newService(w.t, rpc.ServerConfig{
		MaxClientCalls: 3, MaxCalls: 4, MaxClientBytes: 256 << 10, Logger: zap.NewNop(), Admit: w.admit,
		// The small window cuts even these offers into several slices.
		Conn: qpactor.Config{HighWater: 64 << 10, TransferWindow: 32 << 10},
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
	w.rails = listenOnMorePorts(w.t, s, w.serving)
}

func (w *world) handle(ctx context.Context, call *rpc.Call) {
	r := &w.records[binary.BigEndian.Uint32(call.Body)]
	r.runs.Add(1)
	if call.Carrier() == testenv.Carrier() {
		w.carried.Add(1)
	}
	w.checkBody(r, call)
	w.checkSession(r, call.Session())
	if giveUp := r.onStart.Load(); giveUp != nil {
		(*giveUp)()
	}
	switch r.manner {
	case replyAtOnce:
		_ = call.Reply(r.reply())
	case replyLater:
		time.AfterFunc(time.Duration(r.number%3)*time.Millisecond, func() { _ = call.Reply(r.reply()) })
	case replyInParts:
		reply := r.reply()
		_ = call.ReplyParts([]qpactor.Buffer{qpactor.Bytes(reply[:2]), qpactor.Bytes(reply[2:])}, func() { clear(reply) })
	case fillOffer:
		if err := w.fill(r, call); err != nil {
			_ = call.Fail(err)
		} else {
			_ = call.Reply(r.reply())
		}
	case failWithCode:
		_ = call.Fail(code(rpc.Code(1 + r.number)))
	case crash:
		panic("as the model asked")
	case awaitCancel:
		<-ctx.Done()
		_ = call.Fail(ctx.Err())
	case returnWithContext:
		<-ctx.Done()
	case answerTooLate:
		w.late.Go(func() {
			<-ctx.Done()
			time.Sleep(time.Duration(r.number%3) * time.Millisecond)
			w.checkBody(r, call)
			assert.Error(w.t, call.Reply(call.Body))
		})
	default:
	}
}

func (w *world) checkBody(r *record, call *rpc.Call) {
	assert.True(w.t, bytes.Equal(testenv.Pattern(-r.number, len(call.Body)-4), call.Body[4:]), "the request of call %d", r.number)
}

func (w *world) fill(r *record, call *rpc.Call) error {
	buffer, err := call.Memory().NewBuffer(call.Offered())
	if err != nil {
		return err
	}
	defer buffer.Release()
	if err := call.ReadOffer(0, buffer); err != nil {
		return err
	}
	assert.True(w.t, bytes.Equal(testenv.Pattern(-r.number, r.offer.offered()), buffer.Bytes()), "what call %d offered", r.number)
	copy(buffer.Bytes(), testenv.Pattern(r.number, r.to-r.from))
	time.Sleep(time.Duration(r.number%3) * time.Millisecond)
	return call.WriteOffer(r.from, buffer.Slice(0, r.to-r.from))
}

// lendToKeeper makes a call whose server then writes through its descriptor, and far beyond, while the other calls go on.
func (w *world) lendToKeeper(s shape) {
	ctx := testenv.Context(w.t)
	request, returned := lend(s.of(w.offers.Buffer(callers*slotSize, slotSize))...)
	result := start(ctx, w.t, w.keeperClient, request)
	var kept []qpactor.Remote
	for over := false; !over; {
		select {
		case arrived := <-w.keeper.requests:
			kept = append(kept, arrived.offer[0])
			arrived.reply()
		case got := <-result:
			over = true
			assert.NotErrorIs(w.t, got.err, context.DeadlineExceeded)
		}
	}
	testenv.Receive(w.t, returned)
	for _, part := range kept {
		w.keeper.scribble(ctx, part)
		part.Addr -= slotSize
		w.keeper.scribble(ctx, part)
	}
	w.checkReclaimed(w.offered[callers*slotSize:])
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
		w.lendToKeeper(shapes[dice.IntN(len(shapes))])
	}
	calling.Wait()
	w.settle()
}

func (w *world) trouble(dice *rand.Rand) {
	if w.losesOnlyRails {
		for range 8 {
			w.breakOneOfSeveralConns(dice)
		}
		return
	}
	i := dice.IntN(2)
	switch dice.IntN(7) {
	case 5:
		w.breakAnyConn(dice)
	case 6:
		w.endAnySession(dice)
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
	returned, slot := make(chan bool, 2), w.offered[caller*slotSize:][:slotSize]
	request := rpc.Request{
		Method: opOther, Body: append(binary.BigEndian.AppendUint32(nil, uint32(number)), testenv.Pattern(-number, anySize(dice))...),
		Returned: func() { r.returns.Add(1); returned <- true },
	}
	w.checkReclaimed(slot)
	offers := r.manner == fillOffer || r.manner >= awaitCancel && dice.IntN(2) == 0
	var want []byte
	if offers {
		whole := []qpactor.Buffer{w.offers.Buffer(caller*slotSize, slotSize), qpactor.Bytes(slot)}[dice.IntN(2)]
		request.Offer = r.offer.of(whole)
		r.offer.scatter(slot, 0, testenv.Pattern(-number, r.offer.offered()))
		want = bytes.Clone(slot)
	}
	limit := testenv.Context(w.t)
	ctx, cancel := r.context(limit, dice)
	defer cancel()

	result, client := make(chan outcome, 2), w.clientOf(number)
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
	if !offers {
		return
	}
	select {
	case <-returned:
	case <-limit.Done():
		w.t.Errorf("the offer of call %d was never returned", number)
	}
	written := testenv.Pattern(number, r.to-r.from)
	if r.manner == fillOffer {
		r.offer.scatter(want, r.from, written)
		if got.err != nil {
			// Any of those bytes may have been written, but no others.
			r.offer.scatter(slot, r.from, written)
		}
	}
	assert.True(w.t, bytes.Equal(want, slot), "the offer of call %d", number)
	copy(slot, bytes.Repeat([]byte{reclaimed}, len(slot)))
}

// context returns the call's context, with which its caller may give up at any point.
func (r *record) context(limit context.Context, dice *rand.Rand) (context.Context, context.CancelFunc) {
	delay := time.Duration(dice.IntN(testenv.Scale(4000, 100000))) * time.Microsecond
	ways := 16
	if r.manner >= awaitCancel {
		ways = 5
	}
	how := dice.IntN(ways)
	if how < 2 {
		return context.WithTimeout(limit, delay)
	}
	ctx, cancel := context.WithCancel(limit)
	switch how {
	case 2:
		time.AfterFunc(delay, cancel)
	case 3:
		// That is before the call, or while its request is made.
		go cancel()
	case 4:
		r.onStart.Store(&cancel)
	}
	return ctx, cancel
}

func (w *world) checkReclaimed(offer []byte) {
	assert.Equal(w.t, len(offer), bytes.Count(offer, []byte{reclaimed}), "memory was written that was not lent")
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
	gaveUp := ctx.Err() != nil || errors.Is(got.err, context.DeadlineExceeded)
	assert.False(w.t, w.losesOnlyRails && r.manner <= fillOffer && !gaveUp, "call %d failed with a rail: %v", r.number, got.err)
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
			return err == nil && client.Stats().InFlight == 0 && w.isWhole(client)
		})
	}
	if w.losesOnlyRails {
		w.checkSessionsHaveLasted()
	}
	for _, server := range w.servers {
		require.NoError(w.t, server.Shutdown(testenv.Context(w.t)))
		stats := server.Stats()
		assert.Zero(w.t, int64(stats.Clients+stats.InFlight)+stats.RequestBytes+stats.ReplyBytes, "%+v", stats)
	}
	w.late.Wait()
	w.checkSessionsHaveEnded()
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
	w.t.Logf("%d of %d calls had replies", w.replied.Load(), len(w.records))
	for _, client := range w.clients {
		w.t.Logf("%+v, %d notices", client.Stats(), client.notices.Load())
	}
}
