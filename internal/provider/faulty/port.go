package faulty

import "github.com/rdmaloop/rdmaloop/internal/provider"

// RaisePortEvent raises an event on the first port of every device, and changes nothing.
func (p *Provider) RaisePortEvent(kind provider.AsyncType) {
	for _, d := range all(p, p.devices) {
		d.raise(provider.AsyncEvent{Type: kind, Port: 1})
	}
}
