//go:build cgo && linux

package nulldev

import (
	"context"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// verbsServer has the C loop's algorithm, queues and buffers. It uses packages verbs and cmevents
// directly, with no loop or actor.
type verbsServer struct {
	cq      *verbs.CQ
	qps     []*verbs.QP
	buffers *verbs.MR
	// sges is reused for every receive, so that posting one allocates nothing.
	sges [1]verbs.SGE
}

func acceptOnVerbs(conns int) *verbsServer {
	channel := child.Must(cmevents.NewChannel(child.Must(verbs.Open(verbs.RDMACore))))
	listener := child.Must(channel.NewID(cmevents.SpaceTCP))
	child.Check(listener.Bind(listenAddr))
	child.Check(listener.Listen(conns))
	pd := child.Must(listener.Device().NewPD())
	s := &verbsServer{
		cq:      child.Must(listener.Device().NewCQ(conns*(baselineSends+baselineRecvs), nil)),
		buffers: child.Must(pd.NewMR(conns*baselineRecvs*baselineStride, verbs.AccessLocalWrite)),
	}
	config := verbs.QPConfig{
		SendCQ: s.cq,
		Limits: verbs.QPLimits{SendDepth: baselineSends, RecvDepth: baselineRecvs, Inline: messageSize},
	}
	dial(conns, bareVerbs)
	for len(s.qps) < conns {
		event := child.Must(channel.Wait(context.Background()))
		if event.Type != cmevents.EventConnectRequest {
			continue
		}
		first := len(s.qps) * baselineRecvs
		s.qps = append(s.qps, child.Must(event.ID.NewQP(pd, config)))
		for i := range baselineRecvs {
			child.Check(s.postReceive(first + i))
		}
		child.Check(event.ID.Accept(cmevents.ConnParam{}))
	}
	return s
}

func (s *verbsServer) postReceive(id int) error {
	s.sges[0] = s.buffers.SGE(id*baselineStride, baselineBuffer)
	_, err := s.qps[id/baselineRecvs].PostRecv(verbs.RecvWR{ID: uint64(id), SGEs: s.sges[:]})
	return err
}

// run echoes messages, and ends only by failing.
func (s *verbsServer) run() error {
	completions := make([]verbs.Completion, baselinePoll)
	sends := make([]uint8, len(s.qps))
	buffers := s.buffers.Bytes()
	reply := []verbs.SendWR{{Opcode: verbs.OpSend}}
	for {
		n, err := s.cq.Poll(completions)
		if err != nil {
			return err
		}
		for i := range n {
			done := &completions[i]
			if done.Status != verbs.StatusSuccess {
				return done.Err()
			}
			if done.Opcode != verbs.CompletedRecv {
				continue
			}
			id := int(done.ID)
			conn := id / baselineRecvs
			reply[0].Inline = buffers[id*baselineStride:][:done.Length]
			reply[0].Flags = 0
			sends[conn]++
			if sends[conn]%baselineSignalEvery == 0 {
				reply[0].Flags = verbs.SendSignaled
			}
			if _, err := s.qps[conn].PostSend(reply...); err != nil {
				return err
			}
			if err := s.postReceive(id); err != nil {
				return err
			}
		}
	}
}
