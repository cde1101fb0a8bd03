package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/ping"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// examine makes the doctor's report. The timeout limits each port's connection to itself.
func examine(ctx context.Context, timeout time.Duration, con console.Console) *doctorReport {
	defer con.EndProgress()
	installed := verbs.Installed()
	// The lists start out empty rather than nil, so that JSON shows them as [] and not as null.
	r := &doctorReport{
		Verdict:       unusable,
		KernelDevices: append([]string{}, installed.KernelDevices...),
		LockedMemory:  readLockedMemory(),
		Devices:       []deviceReport{},
		Connections:   []connectionReport{},
		Problems:      []problem{},
	}
	var libraryErr error
	for _, library := range installed.Libraries {
		entry := libraryReport{Name: library.Name, Path: library.Path}
		if library.Err != nil {
			entry.Error = library.Err.Error()
			libraryErr = library.Err
		}
		r.Libraries = append(r.Libraries, entry)
	}

	provider := r.examineProvider(installed.WithoutRC, libraryErr)
	if provider == nil {
		return r
	}
	devices, err := provider.Devices()
	if err != nil {
		r.add(accessProblem(err))
		return r
	}
	for _, device := range devices {
		con.Progress("checking", device.String())
		r.examineDevice(ctx, device, timeout)
	}
	if provider.Name() == verbs.RDMACore {
		r.findUnusableDevices(installed.WithoutRC)
		r.examineLockedMemory()
		if p, found := arpProblem(r.Devices, hostInterfaces()); found {
			r.add(p)
		}
	}

	connected := slices.ContainsFunc(r.Connections, func(c connectionReport) bool { return c.Error == "" })
	if connected && provider.Fallback() {
		r.Verdict = embeddedOnly
	} else if connected {
		r.Verdict = usable
	}
	return r
}

func (r *doctorReport) add(p problem) { r.Problems = append(r.Problems, p) }

// examineProvider opens the provider that programs get. It returns nil if there is no point in
// trying that provider's devices. withoutRC names the kernel's devices that have no RC connections,
// and libraryErr says why a library could not be loaded, if one could not.
func (r *doctorReport) examineProvider(withoutRC []string, libraryErr error) *verbs.Provider {
	provider, err := verbs.Open(verbs.Auto)
	if err != nil {
		r.Provider.Error = console.Cause(err)
		r.add(providerProblem(err, libraryErr))
		return nil
	}
	r.Provider = providerReport{Name: provider.Name(), Reason: provider.Reason()}

	usesKernel := provider.Name() == verbs.RDMACore
	// The lack of a device is no problem for a user who has asked for the embedded provider.
	// Fallback is true only if that provider was chosen for lack of a device.
	wantsDevice := usesKernel || provider.Fallback()
	hasDevice := len(r.KernelDevices) > len(withoutRC)
	if wantsDevice && !hasDevice {
		r.add(noDeviceProblem(withoutRC))
		if libraryErr != nil {
			r.add(libraryProblem(libraryErr))
		}
		if usesKernel {
			return nil
		}
	} else if provider.Fallback() {
		r.add(onlySIWProblem(provider.Reason()))
	}
	if usesKernel && singleThreadedMLX5 {
		r.add(singleThreadedProblem())
	}
	return provider
}

// findUnusableDevices reports each device that the kernel has, and that supports RC, but that
// libibverbs does not list.
func (r *doctorReport) findUnusableDevices(withoutRC []string) {
	for _, name := range r.KernelDevices {
		listed := slices.ContainsFunc(r.Devices, func(d deviceReport) bool { return d.Name == name })
		if !listed && !slices.Contains(withoutRC, name) {
			r.add(unlistedDeviceProblem(name))
		}
	}
}

// examineDevice describes a device, and connects each of its working ports to itself.
func (r *doctorReport) examineDevice(ctx context.Context, device *verbs.Device, timeout time.Duration) {
	described := describeDevice(device)
	r.Devices = append(r.Devices, described)
	if device.Info().GUID == 0 {
		r.add(zeroGUIDProblem(described.Name))
		return
	}
	for _, port := range described.Ports {
		if p, found := portProblem(described.Name, port); found {
			r.add(p)
			continue
		}
		connection := connectionReport{Device: described.Name, Address: port.Addresses[0]}
		// Prefer a loopback address, so that nothing listens where other hosts can reach it.
		if i := slices.IndexFunc(port.Addresses, netip.Addr.IsLoopback); i >= 0 {
			connection.Address = port.Addresses[i]
		}
		if err := connection.measure(ctx, timeout); err != nil {
			connection.Error = err.Error()
			r.add(connectionProblem(connection, described.Driver, port.Interface, err))
		}
		r.Connections = append(r.Connections, connection)
	}
}

func describeDevice(device *verbs.Device) deviceReport {
	info := device.Info()
	described := deviceReport{
		Name:         info.Name,
		Driver:       info.Driver,
		GUID:         fmt.Sprintf("%016x", info.GUID),
		Capabilities: info.Capabilities.String(),
		Quirks:       []quirkReport{},
		RingBytes:    device.RingBytes(defaultQueues(info)),
	}
	for _, quirk := range device.Quirks() {
		described.Quirks = append(described.Quirks, quirkReport(quirk))
	}
	for i := range info.Ports {
		described.Ports = append(described.Ports, describePort(device, uint8(i+1)))
	}
	return described
}

func describePort(device *verbs.Device, number uint8) portReport {
	port, err := device.Port(number)
	if err != nil {
		return portReport{Number: number, Addresses: []netip.Addr{}, Error: err.Error()}
	}
	return portReport{
		Number:    number,
		State:     port.State.String(),
		Transport: transportName(device.Info().Transport, port.LinkLayer),
		MTU:       port.ActiveMTU,
		Interface: port.Interface,
		Addresses: append([]netip.Addr{}, port.Addrs...),
		state:     port.State,
		link:      port.LinkLayer,
	}
}

// defaultQueues returns the sizes of the queues that a connection with the zero qpactor.Config has.
func defaultQueues(info verbs.DeviceInfo) verbs.QPLimits {
	limits := verbs.QPLimits{SendDepth: 32, SendSGE: min(2, info.MaxSGE), Inline: min(80, info.MaxInline)}
	sharesReceiveQueue := info.Capabilities.Has(verbs.CapSRQ | verbs.CapWaitsForReceive)
	if !sharesReceiveQueue {
		limits.RecvDepth = 36
		limits.RecvSGE = 1
	}
	return limits
}

func transportName(transport verbs.Transport, link verbs.LinkLayer) string {
	switch {
	case transport == verbs.TransportIWARP:
		return "iWARP"
	case link == verbs.LinkEthernet:
		return "RoCE"
	default:
		return "InfiniBand"
	}
}

// measure listens at c.Address, dials it with the defaults that a program gets, and checks a few
// echoes. It records how long the dial and a round trip took, and what carries a busy connection.
func (c *connectionReport) measure(ctx context.Context, timeout time.Duration) (err error) {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	ln, err := ping.Listen(l, netip.AddrPortFrom(c.Address, 0).String(), nil)
	if err != nil {
		return err
	}
	began := time.Now()
	client, err := ping.Dial(ctx, l, netip.AddrPortFrom(c.Address, ln.Addr().Port()).String(), timeout)
	if err != nil {
		return err
	}
	dialTime := time.Since(began)
	carrier, err := client.FindCarrier(ctx)
	if err != nil {
		return err
	}
	// A message of this size is too large to go inline, so it needs registered memory both ways.
	const size, count = 1024, 5
	latency, err := client.RoundTrips(ctx, size, count, timeout, ping.NoProgress)
	if err != nil {
		return err
	}
	c.Connect = dialTime
	c.Carrier = carrier
	c.RoundTrip = latency.P50
	return client.Close()
}
