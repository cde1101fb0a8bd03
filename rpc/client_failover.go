package rpc

import (
	"cmp"
	"errors"
	"slices"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file carries the calls of a session with rails over the loss of a connection. The client
// waits until its own QP is gone, and only then tells the server. That is the fence of
// server_session_conns.go. It then asks after each request that went on that connection, and the
// server refuses those that never arrived, so that they are sent again.

var errLostAtServer = errors.New("the server's end of this connection has failed")

// deviceForLocked returns the session's name for the device that a new connection is on.
func (s *clientSession) deviceForLocked(conn *clientConn, memory qpactor.Memory) device {
	if !s.hasRails() {
		return device{memory: memory}
	}
	known := s.rails.devices
	if i := slices.IndexFunc(known, func(d device) bool { return d.memory == memory }); i >= 0 {
		return known[i]
	}
	d := device{number: deviceNumber(conn.number), memory: memory}
	s.rails.devices = append(s.rails.devices, d)
	return d
}

// devicesFor returns the devices of the usable connections, best first, and for how many of them an
// attempt's offer should have keys.
func (s *clientSession) devicesFor(a *attempt, first qpactor.Buffer) (devices []device, wanted int) {
	s.client.mu.Lock()
	for _, conn := range s.conns {
		if conn.isUsable() && !slices.Contains(devices, conn.device) {
			devices = append(devices, conn.device)
		}
	}
	front := slices.Index(devices, a.via.device)
	s.client.mu.Unlock()

	if len(devices) == 0 {
		// The session is ending, as the attempt is about to find.
		return []device{a.conn.device}, 1
	}
	if a.offered > bulkSize || front < 0 {
		// Offers that need only some of the devices take turns on them.
		front = int(a.id % uint32(len(devices)))
	}
	devices = slices.Concat(devices[front:], devices[:front])
	sortByDistance(devices, first)
	// A further key pays only if it gets enough of the bytes.
	const bytesPerKey = 256 << 10
	return devices, min(max(a.offered/bytesPerKey, 1), s.client.config.Rails, len(devices))
}

// sortByDistance puts the devices that are nearest to b first, and keeps the order of the equally
// near. A distance can cost a system call, so each is found once.
func sortByDistance(devices []device, b qpactor.Buffer) {
	if len(devices) == 1 {
		return
	}
	distances := make(map[deviceNumber]int, len(devices))
	for _, d := range devices {
		distances[d.number] = d.memory.DistanceTo(b)
	}
	slices.SortStableFunc(devices, func(x, y device) int { return cmp.Compare(distances[x.number], distances[y.number]) })
}

// connsFrameLocked returns the message that lists the session's connections.
func (s *clientSession) connsFrameLocked() frame {
	listed := make([]listedConn, len(s.conns))
	for i, conn := range s.conns {
		listed[i] = listedConn{number: conn.number, device: stillDialling}
		if conn.actor != nil {
			listed[i].device = conn.device.number
		}
	}
	return frame{kind: kindConns, id: uint32(s.dials - 1), body: encodeConns(listed)}
}

// announceLocked lets the server use a connection that has opened, and the offers under way too.
func (s *clientSession) announceLocked(conn *clientConn) {
	go sendInOrder(conn.actor, s.connsFrameLocked())
	s.noteNewDevicesLocked()
	if addr := conn.actor.RemoteAddr(); !slices.Contains(s.rails.reached, addr) && len(s.rails.reached) < maxAddresses {
		s.rails.reached = append(s.rails.reached, addr)
	}
}

// onLostLocked ends a connection whose other end has failed. If this end has gone already, word of
// that is on its way.
func (s *clientSession) onLostLocked(number connNumber) {
	for _, conn := range s.conns {
		if conn.number == number && conn.actor != nil {
			s.avoidLocked(conn)
			conn.actor.Abort(errLostAtServer)
		}
	}
}

// recoverLocked goes on without a connection whose QP is gone, or whose dial has failed. Everything
// that may have been lost with it is sent again on via.
func (s *clientSession) recoverLocked(lost, via *clientConn) {
	frames := []frame{s.connsFrameLocked()}
	if lost.actor != nil {
		s.client.counts.connsLost.Add(1)
		nudge(s.rails.changed)
		frames = append(frames, frame{kind: kindNoticed, id: s.notices.handled.Load()})
	}
	for id, a := range s.calls {
		if a.via == lost {
			a.via = via
			frames = append(frames, frame{kind: kindQuery, id: id})
			if a.abandoned {
				frames = append(frames, frame{kind: a.cancelKind, id: id})
			}
		}
	}
	go func() {
		sendInOrder(via.actor, frames...)
		// New keys must follow the fence, or they could reach the server before their request.
		if lost.actor != nil {
			s.client.mu.Lock()
			defer s.client.mu.Unlock()
			s.noteNewDevicesLocked()
		}
	}()
}

func (s *clientSession) noteNewDevicesLocked() {
	for _, a := range s.calls {
		nudge(a.newDevices)
	}
}

// sendInOrder sends frames, and waits for room. If the connection ends meanwhile, its own recovery
// sends what is then needed.
func sendInOrder(conn *qpactor.Conn, frames ...frame) {
	for i := range frames {
		if waitingSender(conn).send(&frames[i]) != nil {
			return
		}
	}
}
