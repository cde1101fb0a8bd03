package rdmacore

import (
	"os"
	"path/filepath"
	"strings"
)

// IsSIW reports whether a kernel device is Linux's software iWARP. It goes by the
// device's description, which that driver fixes and nobody can change, and loads no library.
func IsSIW(name string) bool {
	description, _ := os.ReadFile(filepath.Join(sysfsDevices, name, "node_desc"))
	return strings.HasPrefix(string(description), "Software iWARP stack")
}
