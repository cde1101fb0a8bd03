package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func examine(ctx context.Context, timeout time.Duration, con console) *doctorReport {
	installed := verbs.Installed()
	r := &doctorReport{
		Verdict: unusable, KernelDevices: append([]string{}, installed.KernelDevices...), LockedMemory: readLockedMemory(),
		Devices: []deviceReport{}, Connections: []selfTest{}, Problems: []problem{},
	}
	var libraryErr error
	for _, library := range installed.Libraries {
		entry := libraryReport{Name: library.Name, Path: library.Path}
		if library.Err != nil {
			entry.Error, libraryErr = library.Err.Error(), library.Err
		}
		r.Libraries = append(r.Libraries, entry)
	}

	provider, err := verbs.Open(verbs.Auto)
	if err != nil {
		r.Provider.Error = causeIn(err)
		r.add(providerProblem(err, libraryErr))
		return r
	}
	r.Provider = providerReport{Name: provider.Name(), Reason: provider.Reason()}
	wantsKernel := provider.Name() == verbs.RDMACore
	if len(r.KernelDevices) == len(installed.WithoutRC) && (wantsKernel || provider.Fallback()) {
		r.add(noDeviceProblem(installed.WithoutRC))
		if libraryErr != nil {
			r.add(libraryProblem(libraryErr))
		}
		if wantsKernel {
			return r
		}
	} else if provider.Fallback() {
		r.add(onlySIWProblem(provider.Reason()))
	}
	if wantsKernel && singleThreadedMLX5 {
		r.add(singleThreadedProblem())
	}
	devices, err := provider.Devices()
	if err != nil {
		r.add(accessProblem(err))
		return r
	}
	for _, device := range devices {
		con.progress("checking", -1, device.String())
		r.examineDevice(ctx, device, timeout)
	}
	if wantsKernel {
		r.examineKernelLimits(installed.WithoutRC)
		if p, found := arpProblem(r.Devices, hostInterfaces()); found {
			r.add(p)
		}
	}
	if slices.ContainsFunc(r.Connections, func(c selfTest) bool { return c.Error == "" }) {
		r.Verdict = usable
		if provider.Fallback() {
			r.Verdict = embeddedOnly
		}
	}
	return r
}

func (r *doctorReport) add(p problem) { r.Problems = append(r.Problems, p) }

func (r *doctorReport) examineKernelLimits(withoutRC []string) {
	for _, name := range r.KernelDevices {
		if !slices.Contains(withoutRC, name) && !slices.ContainsFunc(r.Devices, func(d deviceReport) bool { return d.Name == name }) {
			r.add(problem{"device-unusable", "the kernel has " + name + ", but libibverbs cannot use it", append(driverFixes(), containerFix)})
		}
	}
	if slices.ContainsFunc(r.Problems, func(p problem) bool { return p.Code == codeLockedMemory }) {
		return
	}
	for _, d := range r.Devices {
		if r.LockedMemory.below(uint64(d.RingBytes) * manyConnections) {
			r.add(lockedMemoryProblem(fmt.Sprintf("the locked-memory limit is %s, which the rings of %d connections on %s would fill, with no room for buffers",
				bytesIn(r.LockedMemory.Limit), r.LockedMemory.Limit/uint64(d.RingBytes), d.Name)))
			return
		}
	}
	if r.LockedMemory.below(comfortableLockedMemory) {
		r.add(lockedMemoryProblem(fmt.Sprintf("the locked-memory limit is %s, and a server needs %s for a few hundred connections",
			bytesIn(r.LockedMemory.Limit), bytesIn(comfortableLockedMemory))))
	}
}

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
		test := selfTest{Device: described.Name, Address: port.Addresses[0]}
		// Where loopback will do, nothing listens on an address that others can reach.
		if i := slices.IndexFunc(port.Addresses, netip.Addr.IsLoopback); i >= 0 {
			test.Address = port.Addresses[i]
		}
		if err := test.run(ctx, timeout); err != nil {
			test.Error = err.Error()
			r.add(connectionProblem(test, described.Driver, port.Interface, err))
		}
		r.Connections = append(r.Connections, test)
	}
}

func describeDevice(device *verbs.Device) deviceReport {
	info := device.Info()
	described := deviceReport{
		Name: info.Name, Driver: info.Driver, GUID: fmt.Sprintf("%016x", info.GUID), Capabilities: info.Capabilities.String(),
		Quirks: []quirkReport{}, RingBytes: device.RingBytes(usualQueues(info)),
	}
	for _, quirk := range device.Quirks() {
		described.Quirks = append(described.Quirks, quirkReport(quirk))
	}
	for i := range info.Ports {
		entry := portReport{Number: uint8(i + 1), Addresses: []netip.Addr{}}
		if port, err := device.Port(entry.Number); err != nil {
			entry.Error = err.Error()
		} else {
			entry.state, entry.link = port.State, port.LinkLayer
			entry.State, entry.Transport = port.State.String(), transportName(info.Transport, port.LinkLayer)
			entry.MTU, entry.Interface, entry.Addresses = port.ActiveMTU, port.Interface, append(entry.Addresses, port.Addrs...)
		}
		described.Ports = append(described.Ports, entry)
	}
	return described
}

// usualQueues are the queues of a connection with the zero qpactor.Config.
func usualQueues(info verbs.DeviceInfo) verbs.QPLimits {
	limits := verbs.QPLimits{SendDepth: 32, SendSGE: min(2, info.MaxSGE), Inline: min(80, info.MaxInline)}
	if !info.Capabilities.Has(verbs.CapSRQ | verbs.CapWaitsForReceive) {
		limits.RecvDepth, limits.RecvSGE = 36, 1
	}
	return limits
}

func transportName(transport verbs.Transport, link verbs.LinkLayer) string {
	switch {
	case transport == verbs.TransportIWARP:
		return "iWARP"
	case link == verbs.LinkEthernet:
		return "RoCE"
	}
	return "InfiniBand"
}

// run listens at the test's address, dials it with the defaults that a program gets, and checks an echo.
func (t *selfTest) run(ctx context.Context, timeout time.Duration) (err error) {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	ln, err := respond(l, netip.AddrPortFrom(t.Address, 0).String(), nil)
	if err != nil {
		return err
	}
	began := time.Now()
	s, err := connect(ctx, l, netip.AddrPortFrom(t.Address, ln.Addr().Port()).String(), timeout)
	if err != nil {
		return err
	}
	connected := time.Since(began)
	// It is too large to go inline, and so needs registered memory both ways.
	const size, count = 1024, 5
	times, err := s.roundTrips(ctx, size, count, timeout, noTick)
	if err != nil {
		return err
	}
	t.Connect, t.RoundTrip = connected, summarize(size, times).P50
	return s.close()
}
