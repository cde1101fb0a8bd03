// Package udhook is what a qpactor.Endpoint lends to package mcast and to no user.
package udhook

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Host is the handle of an endpoint. Unless it says otherwise, any goroutine may call a method.
type Host interface {
	// Attach gives the endpoint its guest.
	Attach(g Guest)
	// Refusal returns why the endpoint takes no more work, or nil.
	Refusal() error
	// Reserve keeps room for one Answer, and holds back OnClose until then. It fails as Do does.
	Reserve() error
	// Answer runs task in line with the endpoint's callbacks.
	Answer(task func())
	// Show is Answer without Reserve, for news that may be skipped if the actor is far behind.
	Show(task func())
	// Destination returns where the datagram that is being delivered was sent. It is for OnDatagram only.
	Destination() verbs.GID
	// IsOwn reports whether the endpoint itself has that address and QP number.
	IsOwn(source verbs.GID, qp uint32) bool
	// AfterSends runs then on the reactor, once every send accepted so far has its result.
	AfterSends(then func())
	// Slowly runs step on l and then done on the reactor, and keeps the id and
	// the QP until then. Once the endpoint has stopped it does nothing. Reactor only.
	Slowly(l *lane.Lane, step func() error, done func(error))
}

// Guest extends an endpoint. Its methods run on the reactor.
type Guest interface {
	// CMEvent takes the multicast events of the endpoint's id.
	CMEvent(e cmevents.Event)
	// Wants decides whether a datagram enters the mailbox.
	Wants(header *verbs.UDHeader, sourceQP uint32) bool
	// Stopped says that the QP is about to be destroyed. release runs before that, off the reactor.
	Stopped(cause error) (release func())
}
