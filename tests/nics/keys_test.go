//go:build cgo && linux

package nics

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const writable = verbs.AccessLocalWrite | verbs.AccessRemoteWrite

func TestARevokedDescriptorDoesNotOpenTheRegionThatGetsItsKey(t *testing.T) {
	test := func(t *testing.T, _ nic) {
		c, _ := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		c.echo(t, 1)
		mem := make([]byte, 4096)
		first := must(c.Memory().Register(mem, qpactor.AllowWrite))
		require.NoError(t, first.Close())
		next := must(c.Memory().Register(mem, qpactor.AllowWrite))
		defer next.Close()
		require.Equal(t, first.Remote().Key, next.Remote().Key)

		require.NoError(t, c.Write(patient(t), next.Remote(), 8, qpactor.Bytes([]byte("good"))))
		require.Equal(t, "good", string(mem[8:12]))
		err := c.Write(patient(t), first.Remote(), 0, qpactor.Bytes([]byte("late")))
		require.Equal(t, make([]byte, 4), mem[:4], "the next region was written")
		require.Error(t, err)
	}
	needs(t, provider.QuirkReusesKeys, mlx5RoCE, "the next region was written", test)
	on(t, test, qedr, erdma)
}

func TestAClosedMRDoesNotOpenTheOneThatGetsItsKey(t *testing.T) {
	needs(t, provider.QuirkReusesKeys, mlx5IB, "the next MR was written", func(t *testing.T, _ nic) {
		dialler, acceptor := connectBare(t)
		mem := make([]byte, 4096)
		first := must(acceptor.qp.PD().Register(mem, writable))
		require.NoError(t, first.Close())
		must(acceptor.qp.PD().Register(mem, writable))
		must(dialler.qp.PostSend(verbs.SendWR{Opcode: verbs.OpWrite, Remote: first.Remote(), SGEs: ones(dialler, 4)}))
		require.Equal(t, make([]byte, 4), mem[:4], "the next MR was written")
	})
}

// ones returns that many bytes of b's MR, each set to 1.
func ones(b *bare, count int) []verbs.SGE {
	for i := range count {
		b.mr.Bytes()[i] = 1
	}
	return []verbs.SGE{b.mr.SGE(0, count)}
}

func TestAnMRThatPeersCanReachTakesMessagesAndAnswersOfEverySize(t *testing.T) {
	needs(t, provider.QuirkPollWritesBuffers, mlx5IB, "not mapped", func(t *testing.T, _ nic) {
		dialler, acceptor := connectBare(t)
		before := observe().pinned
		mr := must(acceptor.qp.PD().NewMR(4096, writable))
		for _, size := range []int{8, 100} {
			clear(mr.Bytes())
			must(acceptor.qp.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{mr.SGE(1000, size)}}))
			must(dialler.qp.PostSend(verbs.SendWR{SGEs: ones(dialler, size)}))
			must(acceptor.qp.PostSend(verbs.SendWR{Opcode: verbs.OpRead, Remote: dialler.mr.Remote(), SGEs: []verbs.SGE{mr.SGE(2000, size)}}))
			acceptor.completions(t, 2)
			require.Equal(t, dialler.mr.Bytes()[:size], mr.Bytes()[1000:][:size])
			require.Equal(t, dialler.mr.Bytes()[:size], mr.Bytes()[2000:][:size])
		}
		require.NoError(t, mr.Close())
		require.Equal(t, before, observe().pinned)
	})
}

func isMapped(mem []byte) bool { return unix.Msync(mem[:os.Getpagesize()], unix.MS_ASYNC) == nil }

func TestAClosedMRStaysMappedOnlyWhileAPollMayWriteToIt(t *testing.T) {
	needs(t, provider.QuirkPollWritesBuffers, mlx5IB, "not mapped", func(t *testing.T, _ nic) {
		dialler, acceptor := connectBare(t)
		receiveIntoClosed := func() []byte {
			mr := must(acceptor.qp.PD().NewMR(os.Getpagesize(), verbs.AccessLocalWrite))
			mem := mr.Bytes()
			must(acceptor.qp.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{mr.SGE(0, 8)}}))
			require.NoError(t, mr.Close())
			must(dialler.qp.PostSend(verbs.SendWR{SGEs: ones(dialler, 8)}))
			dialler.completions(t, 1)
			acceptor.completions(t, 1)
			return mem
		}
		early := receiveIntoClosed()
		for range 2 * acceptor.qp.Limits().RecvDepth {
			must(acceptor.qp.PostRecv(verbs.RecvWR{}))
			must(dialler.qp.PostSend(verbs.SendWR{}))
			dialler.completions(t, 1)
			acceptor.completions(t, 1)
		}
		assert.False(t, isMapped(early), "once the queue has moved on")
		late := receiveIntoClosed()
		require.NoError(t, acceptor.qp.Close())
		assert.False(t, isMapped(late), "once the queue is gone")

		refused := must(acceptor.qp.PD().NewMR(os.Getpagesize(), verbs.AccessLocalWrite))
		mem := refused.Bytes()
		_, err := acceptor.qp.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{refused.SGE(0, 8)}})
		require.Error(t, err)
		require.NoError(t, refused.Close())
		assert.False(t, isMapped(mem), "after a post to a queue that is gone")
	})
}

func TestAClosedMRStaysMappedUntilItsSRQIsClosed(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		d := device(t)
		pd := must(d.NewPD())
		srq, mr := must(pd.NewSRQ(verbs.SRQConfig{Depth: 4})), must(pd.NewMR(os.Getpagesize(), verbs.AccessLocalWrite))
		one := must(pd.NewQP(verbs.QPConfig{SendCQ: must(d.NewCQ(8, nil)), SRQ: srq}))
		other := must(pd.NewQP(verbs.QPConfig{SendCQ: must(d.NewCQ(8, nil)), SRQ: srq}))
		mem := mr.Bytes()
		must(srq.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{mr.SGE(0, 8)}}))
		require.NoError(t, errors.Join(mr.Close(), one.Close(), other.Close()))
		require.True(t, isMapped(mem))
		require.NoError(t, srq.Close())
		require.False(t, isMapped(mem))
	}, mlx5IB)
}
