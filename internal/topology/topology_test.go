package topology_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/topology"
)

// newHost makes the sysfs of a host with a GPU at 0000:3b:00.0, and NICs at each distance from it.
func newHost(t *testing.T, onlineNodes string) topology.Tree {
	t.Helper()
	root := t.TempDir()
	write := func(path, line string) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, path), []byte(line+"\n"), 0o644))
	}
	link := func(path, folder string) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o755))
		require.NoError(t, os.MkdirAll(filepath.Join(root, "devices", folder), 0o755))
		require.NoError(t, os.Symlink(filepath.Join(root, "devices", folder), filepath.Join(root, path)))
	}
	write("devices/system/node/online", onlineNodes)
	const gpuSwitch = "pci0000:30/0000:30:01.0/0000:31:00.0/"
	const gpu = gpuSwitch + "0000:32:00.0/0000:3b:00.0"
	const otherSocket = "pci0000:80/0000:80:01.0/0000:81:00.0"
	write("devices/"+gpu+"/numa_node", "0")
	link("bus/pci/devices/0000:3b:00.0", gpu)
	for _, nic := range []struct{ name, folder, node string }{
		{"same-switch", gpuSwitch + "0000:32:01.0/0000:3c:00.0", "0"},
		{"same-root", "pci0000:30/0000:30:02.0/0000:40:00.0", "0"},
		{"same-node", "pci0000:50/0000:50:01.0/0000:51:00.0", "0"},
		{"other-node", otherSocket, "1"},
		{"no-node", "pci0000:90/0000:90:01.0", "-1"},
	} {
		write("devices/"+nic.folder+"/numa_node", nic.node)
		link("class/infiniband/"+nic.name+"/device", nic.folder)
	}
	link("class/infiniband/subfunction/device", otherSocket+"/mlx5_core.sf.2")
	link("class/infiniband/virtual/device", "virtual/net/eth0")
	return topology.Tree(root)
}

func TestANICIsNearerToAGPUTheMoreOfItsPathItShares(t *testing.T) {
	host := newHost(t, "0-1")
	gpu, err := host.PCI("0000:3B:00.0")
	require.NoError(t, err)
	distance := func(name string) int {
		nic := host.NIC(name)
		return nic.DistanceTo(&gpu)
	}
	assert.IsIncreasing(t,
		[]int{distance("same-switch"), distance("same-root"), distance("same-node"), distance("other-node")})
	assert.Equal(t, distance("other-node"), distance("subfunction"))
	assert.Equal(t, distance("same-node"), distance("no-node"))
	for _, name := range []string{"same-switch", "virtual", "missing"} {
		assert.Zero(t, distance(name), name)
	}
}

func TestANICIsFartherFromTheMemoryOfAnotherNode(t *testing.T) {
	host := newHost(t, "0,1")
	nic := host.NIC("other-node")
	assert.True(t, nic.HasNode())
	assert.Equal(t, 1, nic.DistanceToNode(0))
	assert.Zero(t, nic.DistanceToNode(1))
	assert.Zero(t, nic.DistanceToNode(-2))
	onlyNode := newHost(t, "0").NIC("same-node")
	for _, unknown := range []topology.Place{host.NIC("no-node"), host.NIC("missing"), onlyNode} {
		assert.False(t, unknown.HasNode())
		assert.Zero(t, unknown.DistanceToNode(1))
	}
}

func TestAPCIAddressCanBeWrittenInSeveralWays(t *testing.T) {
	host := newHost(t, "0")
	far := host.NIC("other-node")
	for _, address := range []string{"0000:3b:00.0", "00000000:3B:00.0", "3b:00.0"} {
		gpu, err := host.PCI(address)
		require.NoError(t, err)
		assert.Positive(t, far.DistanceTo(&gpu), address)
	}
	absent, err := host.PCI("0001:3b:00.0")
	require.NoError(t, err)
	assert.Zero(t, far.DistanceTo(&absent))
	for _, address := range []string{"", "gpu0", "0000:3b:00", "../0000:3b:00.0"} {
		_, err := host.PCI(address)
		assert.Error(t, err, address)
	}
}
