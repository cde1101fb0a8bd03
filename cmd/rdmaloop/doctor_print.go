package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// print writes the report for a person to read.
func (r *doctorReport) print(w io.Writer) {
	const indent = 15
	section := func(title string, lines ...string) {
		if len(lines) == 0 {
			lines = []string{"none"}
		}
		for _, line := range lines {
			fmt.Fprintf(w, "%-*s%s\n", indent, title, console.Wrap(line, indent+2))
			title = "" // Only the first line has the title.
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
		fmt.Fprintf(w, "\nProblem: %s\n", console.Wrap(p.What, len("Problem: ")))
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
			lines = append(lines, fmt.Sprintf("%s port %d: %s", device.Name, port.Number, port.summary()))
		}
	}
	return lines
}

func (p portReport) summary() string {
	if p.Error != "" {
		return p.Error
	}
	line := fmt.Sprintf("%s, %s, MTU %d", p.State, p.Transport, p.MTU)
	if p.Interface != "" {
		line += ", on " + p.Interface
	}
	if len(p.Addresses) > 0 {
		line += "; addresses"
	}
	for _, addr := range p.Addresses {
		line += " " + addr.String()
	}
	return line
}

func (r *doctorReport) driverLines() (lines []string) {
	for _, device := range r.Devices {
		line := device.Name + ": " + device.Driver
		if device.RingBytes > 0 {
			line += ", which pins about " + console.Bytes(uint64(device.RingBytes)) + " for each connection"
		}
		if len(device.Quirks) > 0 {
			line += "; quirks"
		}
		for _, quirk := range device.Quirks {
			line += " " + quirk.Name
		}
		lines = append(lines, line)
	}
	return lines
}

func (r *doctorReport) connectionLines() (lines []string) {
	for _, c := range r.Connections {
		result := fmt.Sprintf("connected in %s, round trip %s",
			console.Duration(c.Connect), console.Duration(c.RoundTrip))
		if c.Error != "" {
			result = "FAILED"
		}
		lines = append(lines, fmt.Sprintf("%s to %s: %s", c.Device, c.Address, result))
		if c.Carrier != nil {
			lines = append(lines, "a busy connection on this host uses "+c.Carrier.Description)
		}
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
