//go:build cgo && linux

package nics

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestEndingAConnectionDoesNotCrashBroadcomsDriver(t *testing.T) {
	needs(t, provider.QuirkSRQFlushCrashes, bnxtRE, "null receive queue", workOut)
}

func TestSmallMessagesPassWhereInlineIsGrantedAndIgnored(t *testing.T) {
	needs(t, provider.QuirkIgnoresInline, mana, "local protection", workOut)
}

func TestADiallerCanReadWhereItsDepthIsReportedAsZero(t *testing.T) {
	needs(t, provider.QuirkEstablishedLacksDepths, erdma, "ReadDepth", workOut)
}

func TestTheInlineLimitIsWhatTheDriverGrants(t *testing.T) {
	limits := map[nic]int{mlx5IB: 828, bnxtRE: 96, irdmaRoCE: 101, cxgb4: 280, hfi1: 0}
	on(t, func(t *testing.T, n nic) {
		require.Equal(t, limits[n], device(t).Info().MaxInline)
	}, mlx5IB, bnxtRE, irdmaRoCE, cxgb4, hfi1)
}

func TestReadDepthsAreReportedInEachEndsOwnView(t *testing.T) {
	test := func(t *testing.T, _ nic) {
		dialler, _ := connectBare(t)
		conn := dialler.established.Conn
		require.Equal(t, []int{2, 4}, []int{conn.ResponderResources, conn.InitiatorDepth}, "the depths")
	}
	needs(t, provider.QuirkEstablishedSwapsDepths, irdmaIWARP, "the depths", test)
	on(t, test, irdmaRoCE, cxgb4, erdma)
}

func TestAPostAfterThePeersCloseSaysThatTheConnectionHasEnded(t *testing.T) {
	needs(t, provider.QuirkLatePostIsInvalid, cxgb4, "invalid argument", func(t *testing.T, _ nic) {
		dialler, acceptor := connectBare(t)
		require.NoError(t, acceptor.id.Disconnect())
		_, err := dialler.qp.PostSend(verbs.SendWR{Inline: []byte("late")})
		require.ErrorIs(t, err, syscall.ENOTCONN)
		_, err = dialler.qp.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{dialler.mr.SGE(0, 8)}})
		require.ErrorIs(t, err, syscall.ENOTCONN)
	})
}

func TestTheLastWQEEventIsPromisedOnlyWhereItComes(t *testing.T) {
	test := func(t *testing.T, _ nic) {
		d := device(t)
		pd := must(d.NewPD())
		qp := must(pd.NewQP(verbs.QPConfig{SendCQ: must(d.NewCQ(8, nil)), SRQ: must(pd.NewSRQ(verbs.SRQConfig{Depth: 4}))}))
		require.NoError(t, qp.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
		require.Equal(t, observe().lastWQEEvents == 1, d.Info().Capabilities.Has(verbs.CapLastWQEEvent), "the promise")
	}
	needs(t, provider.QuirkNoLastWQEEvent, qedr, "the promise", test)
	on(t, test, mlx5IB)
}

func TestAnEmptyReadOrWriteTouchesNoOtherRequestsBuffer(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		dialler, acceptor := connectBare(t)
		mine, theirs := dialler.mr.Bytes(), acceptor.mr.Bytes()
		copy(mine, "mine")
		copy(theirs, "THEIRS")
		must(dialler.qp.PostSend(
			verbs.SendWR{Opcode: verbs.OpRead, Remote: acceptor.mr.Remote()},
			verbs.SendWR{Opcode: verbs.OpWrite, Remote: acceptor.mr.Remote()},
			verbs.SendWR{Opcode: verbs.OpWrite, Remote: acceptor.mr.Remote().Add(6), SGEs: []verbs.SGE{dialler.mr.SGE(0, 4)}},
		))
		require.Zero(t, dialler.completions(t, 3)[0].Length)
		require.Equal(t, "mine", string(mine[:4]))
		require.Equal(t, "THEIRSmine", string(theirs[:10]))
	}, irdmaRoCE, irdmaIWARP, cxgb4)
}

func TestAnEmptySendBehindAnotherStaysEmpty(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		dialler, acceptor := connectBare(t)
		receive, full := verbs.RecvWR{SGEs: []verbs.SGE{acceptor.mr.SGE(0, 64)}}, verbs.SendWR{SGEs: []verbs.SGE{dialler.mr.SGE(0, 9)}}
		must(acceptor.qp.PostRecv(receive, receive, receive))
		require.Equal(t, 3, must(dialler.qp.PostSend(full, verbs.SendWR{}, full)))
		got := acceptor.completions(t, 3)
		require.Equal(t, []uint32{9, 0, 9}, []uint32{got[0].Length, got[1].Length, got[2].Length})
	}, bnxtRE)
}

func TestAReadLandsInMemoryThatIWARPMayWrite(t *testing.T) {
	needs(t, provider.QuirkReadNeedsRemoteWrite, cxgb4, "local protection", workOut)
}

func TestASmallWriteSurvivesBeingMergedWithTheMessageBehindIt(t *testing.T) {
	needs(t, provider.QuirkNoInlineWrite, cxgb4, "local protection", func(t *testing.T, _ nic) {
		c, _ := connectEcho(t, openLoop(t, loop.Config{Inline: true}), qpactor.Config{})
		c.echo(t, 1)
		region, source := must(c.Memory().Expose(16, qpactor.AllowWrite)), must(c.Memory().NewBuffer(16))
		defer region.Close()
		defer source.Release()
		copy(source.Bytes(), noise(16))
		for range 4 { // A credit can ride in a batch, and then cxgb4 merges nothing.
			// A callback's first four requests leave one by one, and the last pair shares a
			// batch. With its header the message has the 16 bytes that cxgb4 looks for.
			const pairs = 3
			require.NoError(t, c.Do(func() {
				for range pairs {
					if err := errors.Join(c.WriteFunc(region.Remote(), 0, source, func(error) {}), c.Send(noise(8))); err != nil {
						c.Abort(err)
					}
				}
			}))
			for range pairs {
				c.expect(t, noise(8))
			}
		}
		require.Equal(t, noise(16), region.Bytes())
	})
}
