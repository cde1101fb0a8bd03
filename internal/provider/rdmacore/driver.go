package rdmacore

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// driverByVendor holds the vendors that have one RDMA driver, where sysfs names their Ethernet driver or none.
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

// driverOf names the driver of the device whose sysfs directory is given. No verb reports it.
func driverOf(vendor uint32, sysfs string) string {
	if name, ok := driverByVendor[vendor]; ok {
		return name
	}
	// The bus's name for the driver is like mlx5_core, mlx5_core.sf, ib_qib or hfi1.
	link, _ := os.Readlink(filepath.Join(sysfs, "device/driver"))
	_, name := filepath.Split(link)
	name, _, _ = strings.Cut(strings.TrimPrefix(name, "ib_"), "_core")
	return cmp.Or(name, "unknown")
}

// LacksRC reports whether a kernel device is of a kind that has no connections, as EFA and usNIC are.
// One whose kind cannot be read is taken to have them.
func LacksRC(name string) bool {
	text, _ := os.ReadFile(filepath.Join(sysfsDevices, name, "node_type"))
	number, _, _ := strings.Cut(string(text), ":")
	const usNIC, usNICOverUDP, unspecified = "5", "6", "7"
	return number == usNIC || number == usNICOverUDP || number == unspecified
}
