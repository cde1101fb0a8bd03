package verbs

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/rdmacore"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// ProviderName selects an RDMA stack.
type ProviderName string

const (
	// Auto may also be written "auto". It takes the first of these that applies:
	//
	//   - the provider that the environment variable RDMALOOP_PROVIDER names, unless the variable
	//     is unset or "auto";
	//   - RDMACore, if the machine has an InfiniBand, RoCE or iWARP device;
	//   - Soft.
	//
	// Linux's software iWARP, siw, does not count as a device here, because Soft speaks the same
	// wire format and cannot crash the kernel.
	Auto ProviderName = ""
	// RDMACore is the kernel's RDMA stack, through libibverbs and librdmacm.
	RDMACore ProviderName = "rdmacore"
	// Soft is the embedded provider, which implements RDMA inside this process, and needs no
	// device, root or cgo.
	Soft ProviderName = "soft"
)

const providerVariable = "RDMALOOP_PROVIDER"

func (n ProviderName) isAuto() bool { return n == Auto || n == "auto" }

type providerHandle = handle.Of[provider.Provider]

// Provider is an RDMA stack. It holds nothing that needs closing.
type Provider struct {
	providerHandle
	name     ProviderName
	reason   string
	fallback bool
}

// Open returns the named provider. With [Auto], a device that is present but
// unusable is an error, never a reason to fall back to [Soft].
func Open(name ProviderName) (*Provider, error) {
	if runtime.GOOS != "linux" {
		return nil, sys.ErrNotLinux
	}
	p := choose(name)
	inner, err := openStack(p.name)
	if err != nil {
		return nil, fmt.Errorf("open RDMA provider %q, chosen because %s: %w", p.name, p.reason, err)
	}
	p.providerHandle = handle.To[provider.Provider](stack{Provider: inner})
	return p, nil
}

// choose decides which provider a name stands for, and records why. It opens nothing.
func choose(name ProviderName) *Provider {
	if !name.isAuto() {
		return &Provider{name: name, reason: "the program asked for it"}
	}
	if name := ProviderName(os.Getenv(providerVariable)); !name.isAuto() {
		return &Provider{name: name, reason: providerVariable + " names it"}
	}
	withRC, withoutRC := splitByRC(rdmacore.KernelDevices())
	usable := slices.DeleteFunc(slices.Clone(withRC), rdmacore.IsSIW)
	if len(usable) > 0 {
		return &Provider{name: RDMACore, reason: "this machine has " + strings.Join(usable, ", ")}
	}
	reason := "this machine has no RDMA device"
	if len(withRC) > 0 {
		reason += " but software iWARP (" + strings.Join(withRC, ", ") + "), whose driver a peer can crash, " +
			"and the embedded provider speaks the same wire format"
	} else if len(withoutRC) > 0 {
		reason += " with RC connections, only " + strings.Join(withoutRC, ", ")
	}
	return &Provider{name: Soft, reason: reason, fallback: true}
}

func openStack(name ProviderName) (provider.Provider, error) {
	switch name {
	case RDMACore:
		return rdmacore.Open()
	case Soft:
		return soft.Open()
	default:
		if registered, ok := provider.Lookup(string(name)); ok {
			return registered, nil
		}
		return nil, errs.Invalid("no such provider; use auto, %s or %s", RDMACore, Soft)
	}
}

// Name returns the provider in use. It is never [Auto].
func (p *Provider) Name() ProviderName { return p.name }

// Reason says in words why this provider was chosen.
func (p *Provider) Reason() string { return p.reason }

// Fallback reports whether [Auto] took [Soft] because the machine has no RDMA device other than
// siw.
func (p *Provider) Fallback() bool { return p.fallback }

// Devices lists the devices present now.
func (p *Provider) Devices() ([]*Device, error) {
	found, err := handle.Get[provider.Provider](p).Devices()
	if err != nil {
		return nil, failed("list RDMA devices", err)
	}
	devices := make([]*Device, len(found))
	for i, device := range found {
		devices[i] = deviceFor(device)
	}
	return devices, nil
}
