package qpactor

import "time"

// SetHandleLife changes how long the endpoint keeps the address handles that it makes from now on.
func SetHandleLife(e *Endpoint, life time.Duration) {
	set := make(chan struct{})
	e.reactor.Post(func() {
		e.handleTimers.lifetime = life
		close(set)
	})
	<-set
}
