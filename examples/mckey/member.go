package main

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/mcast"
)

// member is one QP in the group.
type member struct {
	run      *exchange
	endpoint *mcast.Endpoint

	// Only the endpoint's callbacks touch these fields.
	group          *mcast.Group
	sent, received int
}

func (m *member) handler() mcast.Handler {
	return mcast.Handler{
		OnCMEvent:  printEvent,
		OnDatagram: m.onDatagram,
		OnWritable: m.send,
		// An endpoint must last for the whole run, so even a graceful close ends any wait.
		OnClose: func(_ *mcast.Endpoint, err error) { m.run.fail(err) },
	}
}

// printEvent prints the C tool's line for an event of the connection manager.
func printEvent(_ *mcast.Endpoint, event cmevents.Event) {
	switch event.Type {
	case cmevents.EventMulticastJoin:
		path := event.UD.Path
		fmt.Printf("mckey: joined dgid: %s mlid 0x%x sl %d\n", path.DestGID, path.DestLID, path.ServiceLevel)
	case cmevents.EventMulticastError:
		fmt.Printf("mckey: event: RDMA_CM_EVENT_MULTICAST_ERROR, status: %d\n", event.Status)
	case cmevents.EventAddrChange:
		fmt.Printf("mckey: event: RDMA_CM_EVENT_ADDR_CHANGE, status: %d\n", event.Status)
	default:
	}
}

func (m *member) onJoin(g *mcast.Group, err error) {
	if err != nil {
		m.run.fail(err)
	}
	m.group = g
	m.run.joined.Add()
}

func (m *member) onDatagram(*mcast.Endpoint, mcast.Datagram) {
	m.received++
	if m.received <= m.run.Messages() {
		m.run.received.Add()
	}
}

// send queues the member's remaining datagrams. If the send queue fills up it returns, and the
// library calls it again, as OnWritable, when there is room.
func (m *member) send(e *mcast.Endpoint) {
	err := m.publishAndFlush(e)
	if err != nil && !errors.Is(err, mcast.ErrWouldBlock) {
		m.run.fail(err)
	}
}

func (m *member) publishAndFlush(e *mcast.Endpoint) error {
	ownNumber := e.QPNumber()
	for m.sent < m.run.Messages() {
		if err := m.group.PublishImmediate(m.run.payload, ownNumber); err != nil {
			return err
		}
		m.sent++
	}
	return e.FlushFunc(func(err error) {
		if err != nil {
			m.run.fail(err)
		}
		m.run.flushed.Add()
	})
}
