// Package topology tells from sysfs how far a NIC is from host memory, or from another PCI device.
// Whatever sysfs does not tell counts as nearest.
package topology

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// Tree is the folder at which sysfs is mounted. Its methods read files, and so are slow.
type Tree string

// System is the running system's sysfs.
const System Tree = "/sys"

// Place is where a device sits in the host. The zero value is an unknown place.
type Place struct {
	// path has the PCI root, each bridge below it, and then the device itself.
	path []string
	// hasNode is false on a host with one NUMA node, where nodes tell no two devices apart.
	hasNode bool
	node    int
}

// NIC returns the place of the RDMA device of that name.
func (t Tree) NIC(name string) Place {
	return t.placeOf(filepath.Join(string(t), "class/infiniband", name, "device"))
}

// pciAddress matches an address in lower case. NVIDIA's tools can pad the domain to eight digits.
var pciAddress = regexp.MustCompile(`^(?:0*([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)

// PCI returns the place of the device at an address such as 0000:3B:00.0. It fails only if the
// address is malformed, since a container's sysfs may not show the device.
func (t Tree) PCI(address string) (Place, error) {
	fields := pciAddress.FindStringSubmatch(strings.ToLower(address))
	if fields == nil {
		return Place{}, fmt.Errorf("%q is not a PCI address such as 0000:3b:00.0", address)
	}
	name := fmt.Sprintf("%04s:%s", fields[1], fields[2])
	return t.placeOf(filepath.Join(string(t), "bus/pci/devices", name)), nil
}

func (t Tree) placeOf(link string) (place Place) {
	folder, err := filepath.EvalSymlinks(link)
	if err != nil {
		return Place{}
	}
	// A subfunction has a folder below that of its PCI device, and only the latter has a node.
	steps := strings.Split(folder, "/")
	for len(steps) > 0 && !pciAddress.MatchString(steps[len(steps)-1]) {
		steps = steps[:len(steps)-1]
	}
	for i, step := range steps {
		if pciRoot.MatchString(step) {
			place.path = steps[i:]
			break
		}
	}
	if place.path == nil || !t.hasSeveralNodes() {
		return place
	}
	place.node, err = strconv.Atoi(readLine(strings.Join(steps, "/") + "/numa_node"))
	place.hasNode = err == nil && place.node >= 0
	return place
}

var pciRoot = regexp.MustCompile(`^pci[0-9a-f]{4,8}:[0-9a-f]{2}$`)

func (t Tree) hasSeveralNodes() bool {
	return strings.ContainsAny(readLine(filepath.Join(string(t), "devices/system/node/online")), ",-")
}

// readLine returns a file's one line, or nothing if the file cannot be read.
func readLine(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}

// HasNode reports whether the distance from p to host memory depends on that memory's NUMA node.
func (p *Place) HasNode() bool { return p.hasNode }

// DistanceToNode returns 1 if p is known to be on another NUMA node, and otherwise 0. A negative
// node is unknown.
func (p *Place) DistanceToNode(node int) int {
	if p.hasNode && node >= 0 && node != p.node {
		return 1
	}
	return 0
}

// DistanceTo returns 0 if p shares a PCI switch with target. It returns more, the less of target's
// path p shares. Among places that share as much, one on another NUMA node is farther.
func (p *Place) DistanceTo(target *Place) int {
	if p.path == nil || target.path == nil {
		return 0
	}
	shared := 0
	for shared < min(len(p.path), len(target.path)) && p.path[shared] == target.path[shared] {
		shared++
	}
	// No other card shares the last two steps, which are the target and the port that it is in.
	const ownSteps = 2
	distance := 2 * max(len(target.path)-ownSteps-shared, 0)
	if target.hasNode {
		distance += p.DistanceToNode(target.node)
	}
	return distance
}
