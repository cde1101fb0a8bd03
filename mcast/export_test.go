package mcast

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
)

// Raise gives the endpoint a CM event that software devices cannot be made to send.
func (e *Endpoint) Raise(event cmevents.Event) {
	e.r.Post(func() { (*guest)(e).CMEvent(event) })
}
