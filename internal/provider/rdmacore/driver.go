package rdmacore

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// driverByVendor maps a vendor id to the vendor's only RDMA driver. It covers the devices for which
// sysfs is no help: their driver link there is missing, or leads to the vendor's Ethernet driver.
var driverByVendor = map[uint32]string{
	0xffffff: provider.DriverRXE,
	0x626d74: provider.DriverSIW,
	0x14e4:   provider.DriverBnxtRE,
	0x8086:   provider.DriverIRDMA,
	0x1425:   provider.DriverCXGB4,
	0x1ded:   provider.DriverERDMA,
	0x1077:   provider.DriverQEDR,
	0x19e5:   provider.DriverHNS,
}

// driverOf names the driver of the device whose sysfs directory is given. No verb reports the
// driver's name.
func driverOf(vendor uint32, sysfs string) string {
	if name, ok := driverByVendor[vendor]; ok {
		return name
	}
	// sysfs has names such as mlx5_core, mlx5_core.sf, ib_qib and hfi1.
	link, _ := os.Readlink(filepath.Join(sysfs, "device/driver"))
	_, name := filepath.Split(link)
	name, _, _ = strings.Cut(strings.TrimPrefix(name, "ib_"), "_core")
	return cmp.Or(name, "unknown")
}

// LacksRC reports whether a kernel device is of a kind that has no RC connections, such as EFA or
// usNIC. A device whose kind cannot be read is taken to have RC.
func LacksRC(name string) bool {
	text, _ := os.ReadFile(filepath.Join(sysfsDevices, name, "node_type"))
	number, _, _ := strings.Cut(string(text), ":")
	const usNIC, usNICOverUDP, unspecified = "5", "6", "7"
	return number == usNIC || number == usNICOverUDP || number == unspecified
}

// IsSIW reports whether a kernel device is Linux's software iWARP. It goes by the device's
// description, which that driver sets and nobody can change. It loads no library.
func IsSIW(name string) bool {
	description, _ := os.ReadFile(filepath.Join(sysfsDevices, name, "node_desc"))
	return strings.HasPrefix(string(description), "Software iWARP stack")
}
