//go:build linux

package qpactor_test

import (
	"bytes"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// twoDevices is a connection on an inline loop that has a second device.
type twoDevices struct {
	stack *faulty.Provider
	loop  *loop.Loop
	conn  *qpactor.Conn
	inbox *rig.Recorder
	// far is the peer's region.
	far *qpactor.Region
}

const pinnedSize = 300_000

func newTwoDevices(t *testing.T) twoDevices {
	t.Helper()
	stack, name := rig.Faulty(t, faulty.Config{SpareDevice: true})
	h := twoDevices{stack: stack, inbox: rig.NewRecorder()}
	h.loop = rig.NewLoop(t, loop.Config{Provider: name, Inline: true})
	h.conn, _ = rig.Connect(t, h.loop, qpactor.Config{}, qpactor.Handler{}, h.inbox.Handler())
	h.far = rig.Expose(t, h.conn.Memory(), pinnedSize, readAndWrite)
	return h
}

func (h twoDevices) spare(t *testing.T) qpactor.Memory {
	t.Helper()
	devices, err := h.loop.Provider().Devices()
	require.NoError(t, err)
	m, err := qpactor.MemoryOn(h.loop, devices[len(devices)-1])
	require.NoError(t, err)
	return m
}

func (h twoDevices) register(t *testing.T, mem []byte) *qpactor.Region {
	t.Helper()
	region, err := qpactor.Register(mem, 0, h.loop)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, region.Close()) })
	return region
}

// bufferUses has each way to move all the bytes of b, which the test reaches as mem. Each starts on
// the reactor.
var bufferUses = map[string]func(t *testing.T, h twoDevices, b qpactor.Buffer, mem []byte){
	"send": func(t *testing.T, h twoDevices, b qpactor.Buffer, mem []byte) {
		require.NoError(t, h.conn.Do(func() { assert.NoError(t, h.conn.SendParts(qpactor.Bytes([]byte{1}), b)) }))
		requireNextMessage(t, h.inbox, []byte{1}, mem)
	},
	"write": func(t *testing.T, h twoDevices, b qpactor.Buffer, mem []byte) {
		require.NoError(t, h.conn.Do(func() {
			assert.NoError(t, h.conn.WriteFunc(h.far.Remote(), 0, b, func(err error) { assert.NoError(t, err) }))
			assert.NoError(t, h.conn.Send(nil))
		}))
		requireNextMessage(t, h.inbox)
		require.True(t, bytes.Equal(mem, h.far.Bytes()[:len(mem)]))
	},
	"read": func(t *testing.T, h twoDevices, b qpactor.Buffer, mem []byte) {
		copy(h.far.Bytes(), testenv.Pattern(9, pinnedSize))
		result := make(chan error, 1)
		require.NoError(t, h.conn.Do(func() {
			assert.NoError(t, h.conn.ReadFunc(b, h.far.Remote(), 0, func(err error) { result <- err }))
		}))
		require.NoError(t, testenv.Receive(t, result))
		require.True(t, bytes.Equal(mem, h.far.Bytes()[:len(mem)]))
	},
}

func TestARegionIsPinnedOnlyWhereItIsUsed(t *testing.T) {
	h := newTwoDevices(t)
	spare := h.spare(t)
	before := h.stack.Open()["MR"]
	region := h.register(t, make([]byte, pinnedSize))
	require.Equal(t, before, h.stack.Open()["MR"])
	for range 2 {
		_, err := region.RemoteOn(spare)
		require.NoError(t, err)
		require.Equal(t, before+1, h.stack.Open()["MR"])
	}
	_, err := region.Remote().MarshalBinary()
	require.ErrorContains(t, err, "RemoteOn")
}

func TestTheFirstUsePinsARegion(t *testing.T) {
	for name, use := range bufferUses {
		t.Run(name, func(t *testing.T) {
			h := newTwoDevices(t)
			mem := testenv.Pattern(1, pinnedSize)
			use(t, h, h.register(t, mem).Buffer(1, pinnedSize-1), mem[1:])
			assert.Zero(t, h.loop.Stats().UnexpectedCopyBytes)
		})
	}
}

func TestTheFirstDatagramPinsARegion(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	h := newTwoDevices(t)
	got := make(chan []byte, 1)
	e := rig.OpenEndpoint(t, h.loop, qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { got <- bytes.Clone(d.Data) },
	})
	mem := testenv.Pattern(1, 1000)
	require.NoError(t, e.SendBuffer(rig.PeerOf(t, e, e), h.register(t, mem).Buffer(0, 1000)))
	require.Equal(t, mem, testenv.Receive(t, got))
	assert.Zero(t, h.loop.Stats().UnexpectedCopyBytes)

	require.NoError(t, e.SendBuffer(rig.PeerOf(t, e, e), rig.Expose(t, h.spare(t), 1000, readAndWrite).Buffer(0, 1000)))
	testenv.Receive(t, got)
	assert.EqualValues(t, 1000, h.loop.Stats().UnexpectedCopyBytes)
}

func TestARegionThatCannotBePinnedIsCopiedAndCounted(t *testing.T) {
	for name, use := range bufferUses {
		t.Run(name, func(t *testing.T) {
			h := newTwoDevices(t)
			mem := testenv.Pattern(1, pinnedSize)
			region := h.register(t, mem)
			part := region.Buffer(0, pinnedSize)
			h.stack.SetHook(func(call faulty.Call) error {
				if call == faulty.Register {
					return syscall.ENOMEM
				}
				return nil
			})
			_, err := region.RemoteOn(h.conn.Memory())
			require.ErrorIs(t, err, syscall.ENOMEM)
			h.stack.SetHook(nil)

			use(t, h, part, mem)
			assert.EqualValues(t, pinnedSize, h.loop.Stats().UnexpectedCopyBytes)
			assert.Greater(t, h.conn.Memory().DistanceTo(part), h.spare(t).DistanceTo(part))

			_, err = region.RemoteOn(h.conn.Memory())
			require.NoError(t, err)
			use(t, h, part, mem)
			assert.EqualValues(t, pinnedSize, h.loop.Stats().UnexpectedCopyBytes)
		})
	}
}

func TestAFirstUseAtTheMemoryLimitIsCopied(t *testing.T) {
	_, name := rig.Faulty(t, faulty.Config{SpareDevice: true})
	h := twoDevices{loop: rig.NewLoop(t, loop.Config{Provider: name, MemoryLimit: 8 << 20}), inbox: rig.NewRecorder()}
	h.conn, _ = rig.Connect(t, h.loop, qpactor.Config{}, qpactor.Handler{}, h.inbox.Handler())
	h.far = rig.Expose(t, h.conn.Memory(), 2<<20, readAndWrite)
	mem := testenv.Pattern(1, 7<<20)
	bufferUses["write"](t, h, h.register(t, mem).Buffer(0, pinnedSize), mem[:pinnedSize])
	assert.EqualValues(t, pinnedSize, h.loop.Stats().UnexpectedCopyBytes)

	_, err := qpactor.Register(make([]byte, 9<<20), 0, h.loop)
	require.ErrorIs(t, err, syscall.ENOMEM)

	// A raw peer takes such a WRITE in one request, for which there is no room to copy.
	testenv.Require(t, verbs.CapWriteImmediate)
	raw, _ := rig.Connect(t, h.loop, qpactor.Config{Raw: true}, qpactor.Handler{}, qpactor.Handler{})
	far := qpactor.Remote{Length: uint64(len(mem)), Rights: qpactor.AllowWrite}
	err = raw.WriteImmediate(testenv.Context(t), far, 0, h.register(t, mem).Buffer(0, len(mem)), 1)
	require.ErrorIs(t, err, qpactor.ErrTooLarge)
}

func TestASlowPinHoldsUpOnlyItsOwnConnection(t *testing.T) {
	h := newTwoDevices(t)
	other := rig.NewRecorder()
	c, _ := rig.Connect(t, h.loop, qpactor.Config{}, other.Handler(), qpactor.Handler{OnMessage: rig.Echo})
	region := h.register(t, make([]byte, pinnedSize))
	mayFinish := make(chan struct{})
	h.stack.SetHook(func(call faulty.Call) error {
		if call == faulty.Register {
			<-mayFinish
		}
		return nil
	})
	result := make(chan error, 1)
	done := func(err error) { result <- err }
	require.NoError(t, h.conn.WriteFunc(h.far.Remote(), 0, region.Buffer(0, pinnedSize), done))
	testenv.Eventually(t, func() bool { return h.loop.Stats().BlockingCalls > 0 })
	assert.NoError(t, c.Send([]byte("passes")))
	requireNextMessage(t, other, []byte("passes"))

	h.conn.Abort(nil)
	assert.NoError(t, region.Close())
	close(mayFinish)
	require.Error(t, testenv.Receive(t, result))
	testenv.Receive(t, region.Done())
}

func TestADeviceThatAppearsLaterPinsARegionAtItsFirstUse(t *testing.T) {
	stack, name := rig.Faulty(t, faulty.Config{})
	h := twoDevices{loop: rig.NewLoop(t, loop.Config{Provider: name}), inbox: rig.NewRecorder()}
	mem := testenv.Pattern(1, pinnedSize)
	region := h.register(t, mem)
	require.GreaterOrEqual(t, h.loop.Stats().RegisteredBytes, int64(pinnedSize))
	stack.RemoveDevices()
	testenv.Eventually(t, func() bool { return h.loop.Stats().RegisteredBytes == 0 })
	stack.RestoreDevices()

	h.conn, _ = rig.Connect(t, h.loop, qpactor.Config{}, qpactor.Handler{}, h.inbox.Handler())
	bufferUses["send"](t, h, region.Buffer(0, pinnedSize), mem)
	assert.Zero(t, h.loop.Stats().UnexpectedCopyBytes)
}

func TestARegionThatIsNotYetPinnedIsStillChecked(t *testing.T) {
	h := newTwoDevices(t)
	_, err := qpactor.Register(nil, 0, h.loop)
	require.ErrorContains(t, err, "the size must be from 1")
	_, err = qpactor.Register(make([]byte, 1), 8, h.loop)
	require.ErrorContains(t, err, "unknown rights")

	page := separateMappings(t, 1)[0]
	require.NoError(t, syscall.Mprotect(page, syscall.PROT_NONE))
	_, err = qpactor.Register(page, 0, h.loop)
	require.ErrorIs(t, err, syscall.EFAULT)

	require.NoError(t, syscall.Mprotect(page, syscall.PROT_READ))
	_, err = qpactor.Register(page, qpactor.AllowWrite, h.loop)
	require.ErrorIs(t, err, syscall.EFAULT)
	part := h.register(t, page).Buffer(0, len(page))
	require.ErrorIs(t, h.conn.Read(testenv.Context(t), part, h.far.Remote(), 0), os.ErrPermission)
}

func TestAReadIntoMemoryThatProvesReadOnlyWhenPinnedFails(t *testing.T) {
	h := newTwoDevices(t)
	page := separateMappings(t, 1)[0]
	part := h.register(t, page).Buffer(0, len(page))
	require.NoError(t, syscall.Mprotect(page, syscall.PROT_READ))
	require.ErrorIs(t, h.conn.Read(testenv.Context(t), part, h.far.Remote(), 0), os.ErrPermission)
}

func TestAGrantWithNoRightsIsUsedInPlace(t *testing.T) {
	for name, use := range bufferUses {
		t.Run(name, func(t *testing.T) {
			h := newTwoDevices(t)
			pooled, err := h.conn.Memory().NewBuffer(pinnedSize)
			require.NoError(t, err)
			exposed := rig.Expose(t, h.conn.Memory(), pinnedSize, readAndWrite)
			unpinned := h.register(t, make([]byte, pinnedSize))
			var grants []*qpactor.Region
			sources := []qpactor.Buffer{pooled, exposed.Buffer(0, pinnedSize), unpinned.Buffer(0, pinnedSize)}
			for i, source := range sources {
				copy(source.Bytes(), testenv.Pattern(i, pinnedSize))
				outer := grantOf(t, qpactor.Memory{}, source.Slice(100, pinnedSize), 0)
				grants = append(grants, grantOf(t, qpactor.Memory{}, outer.Buffer(20, 200_000), 0))
			}
			pooled.Release()
			require.NoError(t, exposed.Close())
			require.NoError(t, unpinned.Close())
			for _, grant := range grants {
				use(t, h, grant.Buffer(3, 100_000), grant.Bytes()[3:100_003])
			}
			assert.Zero(t, h.loop.Stats().UnexpectedCopyBytes)
		})
	}
}

func TestOnlyCopiesOfRegisteredMemoryAreCounted(t *testing.T) {
	for name, use := range bufferUses {
		t.Run(name, func(t *testing.T) {
			h := newTwoDevices(t)
			mem := testenv.Pattern(1, pinnedSize)
			use(t, h, qpactor.Bytes(mem), mem)
			use(t, h, grantOf(t, qpactor.Memory{}, qpactor.Bytes(mem), 0).Buffer(0, pinnedSize), mem)
			foreign := rig.Expose(t, h.spare(t), pinnedSize, readAndWrite)
			bufferUses["send"](t, h, foreign.Buffer(0, 8), foreign.Bytes()[:8])
			require.Zero(t, h.loop.Stats().UnexpectedCopyBytes)

			pooled, err := h.spare(t).NewBuffer(pinnedSize)
			require.NoError(t, err)
			defer pooled.Release()
			use(t, h, pooled, grantOf(t, qpactor.Memory{}, pooled, 0).Bytes())
			use(t, h, foreign.Buffer(0, pinnedSize), foreign.Bytes())
			assert.EqualValues(t, 2*pinnedSize, h.loop.Stats().UnexpectedCopyBytes)
		})
	}
}

func TestADeviceThatWouldCopyIsFarther(t *testing.T) {
	h := newTwoDevices(t)
	own := h.conn.Memory()
	spare := h.spare(t)
	pooled := rig.ReadBuffer(t, h.conn, 100)
	held := grantOf(t, qpactor.Memory{}, pooled, 0).Buffer(0, 100)
	for _, b := range []qpactor.Buffer{pooled, held, h.far.Buffer(0, 100)} {
		assert.Zero(t, own.DistanceTo(b))
		assert.Positive(t, spare.DistanceTo(b))
		assert.Positive(t, qpactor.Memory{}.DistanceTo(b))
		assert.Zero(t, testing.AllocsPerRun(10, func() { spare.DistanceTo(b) }))
	}
	for _, b := range []qpactor.Buffer{{}, qpactor.Bytes([]byte{1}), h.register(t, []byte{1}).Buffer(0, 1)} {
		assert.Zero(t, own.DistanceTo(b))
		assert.Zero(t, spare.DistanceTo(b))
		assert.False(t, b.OnDevice())
	}
}

func TestEqualBuffersAreTheSameBytesOfTheSameMemory(t *testing.T) {
	m := rig.MemoryOn(t, rig.NewLoop(t, loop.Config{}))
	pooled, err := m.NewBuffer(100)
	require.NoError(t, err)
	region := rig.Expose(t, m, 100, readAndWrite)
	held := grantOf(t, m, region.Buffer(0, 100), 0)
	all := []qpactor.Buffer{pooled, region.Buffer(0, 100), held.Buffer(0, 100), qpactor.Bytes(region.Bytes())}
	assert.True(t, qpactor.Bytes(region.Bytes()[4:]).Equal(all[3].Slice(4, 100)))
	pooled.Release()
	reused, err := m.NewBuffer(100)
	require.NoError(t, err)
	defer reused.Release()
	all = append(all, reused)
	for i, b := range all {
		for j, other := range all {
			assert.Equal(t, i == j, b.Equal(other), "%d and %d", i, j)
		}
		assert.True(t, b.Slice(2, 9).Equal(b.Slice(1, 10).Slice(1, 8)))
		assert.False(t, b.Slice(0, 9).Equal(b.Slice(1, 10)))
		assert.False(t, b.Equal(b.Slice(0, 99)))
		assert.False(t, b.Equal(qpactor.Buffer{}))
	}
}

func BenchmarkDistanceTo(b *testing.B) {
	m := rig.MemoryOn(b, rig.NewLoop(b, loop.Config{}))
	part := rig.Expose(b, m, 4096, readAndWrite).Buffer(0, 4096)
	for b.Loop() {
		m.DistanceTo(part)
	}
}
