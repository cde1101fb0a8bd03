package ping

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/session"
	"github.com/rdmaloop/rdmaloop/cmevents"
)

// findRoute takes the steps that come before a handshake, and sets p.device. A dial takes the same
// steps but does not time them, so findRoute takes them on a connection manager id of its own.
func (p *pinger) findRoute(ctx context.Context) {
	p.step(ctx, "look up", p.lookUp)
	if p.failed() {
		return
	}
	channel, err := cmevents.NewChannel(p.loop.Provider())
	if err != nil {
		p.fail("resolve address", err)
		return
	}
	defer channel.Close()
	p.channel = channel

	p.step(ctx, "resolve address", p.resolveAddress)
	if p.failed() {
		return
	}
	defer p.id.Close()
	p.step(ctx, "resolve route", p.resolveRoute)
}

func (p *pinger) lookUp(ctx context.Context) (string, error) {
	ctx, cancel := session.WithTimeout(ctx, p.Timeout)
	defer cancel()
	remotes, err := cmevents.ResolveAll(ctx, cmevents.AnyFamily, p.Address)
	if err != nil {
		return "", err
	}
	p.remotes = remotes
	var hosts []string
	for _, remote := range remotes {
		hosts = append(hosts, remote.Addr().String())
	}
	return strings.Join(hosts, ", "), nil
}

// resolveAddress tries the server's addresses in turn, and keeps the id for the first address that
// resolves.
func (p *pinger) resolveAddress(ctx context.Context) (string, error) {
	var failures error
	for _, remote := range p.remotes {
		id, err := p.channel.NewID(cmevents.SpaceTCP)
		if err != nil {
			return "", err
		}
		var anySource netip.AddrPort
		err = id.ResolveAddr(anySource, remote, p.Timeout)
		if err == nil {
			err = p.awaitEvent(ctx)
		}
		if err != nil {
			failures = errors.Join(failures, err, id.Close())
			continue
		}
		p.id = id
		p.device = id.Device()
		p.report.Device = p.device.String()
		return fmt.Sprintf("%s, port %d", p.device, id.Port()), nil
	}
	return "", failures
}

func (p *pinger) resolveRoute(ctx context.Context) (string, error) {
	if err := p.id.ResolveRoute(p.Timeout); err != nil {
		return "", err
	}
	return "", p.awaitEvent(ctx)
}

// awaitEvent waits for the event that ends a step, and returns the step's error.
func (p *pinger) awaitEvent(ctx context.Context) error {
	// The step was started with p.Timeout as the kernel's timeout, whose event names the cause.
	// This wait lasts a second longer, so that the kernel's timeout expires first.
	ctx, cancel := session.WithTimeout(ctx, p.Timeout+time.Second)
	defer cancel()
	event, err := p.channel.Wait(ctx)
	if err != nil {
		return err
	}
	return event.Err
}
