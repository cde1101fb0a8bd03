package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/verbs"
)

const doctorHelp = `Usage: rdmaloop doctor [--json] [--timeout D]

Lists the RDMA libraries, devices, drivers and their quirks, ports, addresses and
the locked-memory limit, says which provider programs get and why, and connects
to itself on each active port. Each problem comes with the commands that fix it.
It changes nothing, and sends nothing to another machine. Run it as the user, and
in the container, that your program will run as and in.

  --json        print the report as JSON
  --timeout D   how long a connection to itself may take (10s)

Exit status:
  0  RDMA is usable (or the embedded provider is, and RDMALOOP_PROVIDER asks for it)
  1  it is not: programs will fail
  2  the command line is wrong
  3  there is no RDMA device, or only siw: programs fall back to the embedded provider, over TCP
`

type verdict string

const (
	usable       verdict = "usable"
	embeddedOnly verdict = "embedded-only"
	unusable     verdict = "unusable"
)

// doctorReport is the output of "doctor --json".
type doctorReport struct {
	Verdict       verdict         `json:"verdict"`
	Libraries     []libraryReport `json:"libraries"`
	KernelDevices []string        `json:"kernel_devices"`
	Provider      providerReport  `json:"provider"`
	Devices       []deviceReport  `json:"devices"`
	LockedMemory  lockedMemory    `json:"locked_memory"`
	Connections   []selfTest      `json:"connections"`
	Problems      []problem       `json:"problems"`
}

type libraryReport struct {
	Name  string `json:"name"`
	Path  string `json:"path,omitempty"`
	Error string `json:"error,omitempty"`
}

type providerReport struct {
	Name   verbs.ProviderName `json:"name,omitempty"`
	Reason string             `json:"reason,omitempty"`
	Error  string             `json:"error,omitempty"`
}

type deviceReport struct {
	Name         string        `json:"name"`
	Driver       string        `json:"driver"`
	GUID         string        `json:"guid"`
	Capabilities string        `json:"capabilities"`
	Quirks       []quirkReport `json:"quirks"`
	// RingBytes is about how much locked memory the queues of one default connection take.
	RingBytes int          `json:"ring_bytes"`
	Ports     []portReport `json:"ports"`
}

type quirkReport struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

type portReport struct {
	Number    uint8        `json:"number"`
	State     string       `json:"state,omitempty"`
	Transport string       `json:"transport,omitempty"`
	MTU       int          `json:"mtu,omitempty"`
	Interface string       `json:"interface,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
	Error     string       `json:"error,omitempty"`

	state verbs.PortState
	link  verbs.LinkLayer
}

type selfTest struct {
	Device    string        `json:"device"`
	Address   netip.Addr    `json:"address"`
	Connect   time.Duration `json:"connect_ns,omitempty"`
	RoundTrip time.Duration `json:"round_trip_ns,omitempty"`
	Error     string        `json:"error,omitempty"`
}

type problem struct {
	// Code names the kind of problem, for scripts.
	Code  string `json:"code"`
	What  string `json:"what"`
	Fixes []fix  `json:"fixes"`
}

type fix struct {
	Command string `json:"command"`
	// When says which case the command is for.
	When string `json:"when,omitempty"`
}

func doctorCommand(ctx context.Context, args []string, con console) (status int) {
	flags := flag.NewFlagSet("doctor", flag.ContinueOnError)
	asJSON, timeout := flags.Bool("json", false, ""), flags.Duration("timeout", 10*time.Second, "")
	operands, err := parse(flags, args)
	if err == nil && len(operands) > 0 {
		err = fmt.Errorf("it takes no argument, but was given %q", operands)
	} else if err == nil && *timeout <= 0 {
		err = fmt.Errorf("--timeout must be more than 0, not %v", *timeout)
	}
	if err != nil {
		return con.refuse("doctor", doctorHelp, err)
	}

	report := examine(ctx, *timeout, con)
	con.endProgress()
	if ctx.Err() != nil {
		fmt.Fprintln(con.err, "rdmaloop doctor:", context.Cause(ctx))
		return exitFailed
	}
	status = map[verdict]int{usable: exitOK, embeddedOnly: exitEmbeddedOnly, unusable: exitFailed}[report.Verdict]
	if *asJSON {
		return finishJSON(con, report, status)
	}
	report.print(con.out)
	return status
}

func (r *doctorReport) print(w io.Writer) {
	const indent = 15
	section := func(title string, lines ...string) {
		if len(lines) == 0 {
			lines = []string{"none"}
		}
		for _, line := range lines {
			fmt.Fprintf(w, "%-*s%s\n", indent, title, wrap(line, indent+2))
			title = ""
		}
	}
	section("Libraries", r.libraryLines()...)
	if len(r.KernelDevices) == 0 {
		section("Kernel", "has no RDMA device")
	} else {
		section("Kernel", "has "+strings.Join(r.KernelDevices, ", "))
	}
	if r.Provider.Name == "" {
		section("Provider", "cannot "+r.Provider.Error)
	} else {
		section("Provider", fmt.Sprintf("%s, because %s", r.Provider.Name, r.Provider.Reason))
	}
	section("Devices", r.deviceLines()...)
	if len(r.Devices) > 0 {
		section("Drivers", r.driverLines()...)
	}
	section("Locked memory", r.LockedMemory.String())
	section("Connections", r.connectionLines()...)

	for _, p := range r.Problems {
		fmt.Fprintf(w, "\nProblem: %s\n", wrap(p.What, 9))
		for _, f := range p.Fixes {
			if f.When != "" {
				fmt.Fprintf(w, "    # %s\n", f.When)
			}
			fmt.Fprintf(w, "    %s\n", f.Command)
		}
	}
	fmt.Fprintf(w, "\n%s\n", r.conclusion())
}

func (r *doctorReport) libraryLines() (lines []string) {
	for _, library := range r.Libraries {
		if library.Error != "" {
			lines = append(lines, library.Name+" cannot be loaded")
		} else {
			lines = append(lines, library.Path)
		}
	}
	return lines
}

func (r *doctorReport) deviceLines() (lines []string) {
	if len(r.Devices) == 0 && len(r.KernelDevices) > 0 {
		return []string{"none can be opened"}
	}
	for _, device := range r.Devices {
		for _, port := range device.Ports {
			line := fmt.Sprintf("%s port %d: ", device.Name, port.Number)
			if port.Error != "" {
				lines = append(lines, line+port.Error)
				continue
			}
			line += fmt.Sprintf("%s, %s, MTU %d", port.State, port.Transport, port.MTU)
			if port.Interface != "" {
				line += ", on " + port.Interface
			}
			for i, addr := range port.Addresses {
				if i == 0 {
					line += "; addresses"
				}
				line += " " + addr.String()
			}
			lines = append(lines, line)
		}
	}
	return lines
}

func (r *doctorReport) driverLines() (lines []string) {
	for _, device := range r.Devices {
		line := device.Name + ": " + device.Driver
		if device.RingBytes > 0 {
			line += ", which pins about " + bytesIn(uint64(device.RingBytes)) + " for each connection"
		}
		for i, quirk := range device.Quirks {
			if i == 0 {
				line += "; quirks"
			}
			line += " " + quirk.Name
		}
		lines = append(lines, line)
	}
	return lines
}

func (r *doctorReport) connectionLines() (lines []string) {
	for _, c := range r.Connections {
		result := fmt.Sprintf("connected in %s, round trip %s", short(c.Connect), short(c.RoundTrip))
		if c.Error != "" {
			result = "FAILED"
		}
		lines = append(lines, fmt.Sprintf("%s to %s: %s", c.Device, c.Address, result))
	}
	return lines
}

func (r *doctorReport) conclusion() string {
	switch {
	case r.Verdict == unusable:
		return "RDMA is NOT usable."
	case r.Verdict == embeddedOnly && len(r.KernelDevices) > 0:
		return "No RDMA device that programs take by default. They will run, on the embedded provider over TCP and UDP."
	case r.Verdict == embeddedOnly:
		return "No RDMA device. Programs will run, on the embedded provider over TCP and UDP."
	case r.Provider.Name == verbs.Soft:
		return "The embedded provider is usable. No RDMA device was tried."
	case len(r.Problems) > 0:
		return "RDMA is usable, but see the problems above."
	}
	return "RDMA is usable."
}
