//go:build linux

package rc

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

var errCorruptRings = errors.New("the peer has corrupted the shared memory")

// ringServer lets the engines serve a stream's shared rings. It implements [engine.Rings], and the
// QP's Mutex guards it.
type ringServer struct {
	stream *stream
	// rings is nil once stop has been called.
	rings    *shm.Rings
	doorbell engine.Watch
	// polled says, for each side of the watch, whether that engine looks at the rings itself. An
	// engine that does not needs the doorbell.
	polled [2]bool
}

// serveRings has the QP's engines watch the doorbell of rings. If it fails, the caller still owns
// the rings.
func serveRings(s *stream, rings *shm.Rings) (*ringServer, error) {
	r := &ringServer{stream: s, rings: rings}
	r.doorbell = engine.Watch{
		FD:         int(rings.Doorbell),
		Rings:      r,
		RecvEngine: s.qp.RecvEngine(),
		SendEngine: s.qp.SendEngine(),
	}
	// An engine that is both has only the first side.
	r.polled[1] = r.doorbell.RecvEngine == r.doorbell.SendEngine
	if err := r.doorbell.Want(sys.Readable | engine.EdgeTriggered); err != nil {
		r.doorbell.Stop()
		return nil, err
	}
	return r, nil
}

// Poll reads what the peer's ring holds, and writes if this side's ring has room again.
func (r *ringServer) Poll(e *engine.Engine) engine.RingsState {
	s := r.stream
	s.qp.Mutex.Lock()
	defer s.qp.Mutex.Unlock()
	if r.rings == nil {
		return engine.RingsClosed
	}
	if side := r.doorbell.Side(e); !r.polled[side] {
		r.polled[side] = true
		if r.polled[1-side] {
			r.rings.SetWants(0)
		}
	}
	wants := s.ringWants()
	hasBytes := r.rings.CanHave(wants & shm.WantsBytes)
	hasRoom := r.rings.CanHave(wants & shm.WantsRoom)
	if !hasBytes && !hasRoom {
		r.askForDoorbell()
		return engine.RingsIdle
	}
	if hasRoom {
		s.blocked = false
	}
	if hasBytes {
		e.CountRead(s.read(e.Scratch()))
	}
	s.qp.Advance()
	return engine.RingsWorked
}

// Rest asks for the doorbell on e's behalf.
func (r *ringServer) Rest(e *engine.Engine) {
	r.stream.qp.Mutex.Lock()
	defer r.stream.qp.Mutex.Unlock()
	if r.rings != nil {
		r.polled[r.doorbell.Side(e)] = false
		r.askForDoorbell()
	}
}

// Awaited reports whether one of the QP's CQs is armed on e's channel.
func (r *ringServer) Awaited(e *engine.Engine) bool { return r.stream.qp.Awaited(e) }

// askForDoorbell tells the peer what the stream is waiting for, if an engine depends on the
// doorbell. It must follow each change of what the stream wants.
func (r *ringServer) askForDoorbell() {
	if !r.polled[0] || !r.polled[1] {
		r.rings.SetWants(r.stream.ringWants())
	}
}

// stop takes the rings from the engines, and returns them for the caller to close.
func (r *ringServer) stop() *shm.Rings {
	r.doorbell.Stop()
	rings := r.rings
	r.rings = nil
	rings.MarkClosed()
	return rings
}

// ringWants returns what the stream is waiting for from its rings.
func (s *stream) ringWants() (wants shm.Wants) {
	if s.socket.in != nil && s.reading() {
		wants = shm.WantsBytes
	}
	if s.socket.out != nil && s.blocked && s.canWrite() {
		wants |= shm.WantsRoom
	}
	return wants
}
