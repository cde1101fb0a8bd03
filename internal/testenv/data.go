package testenv

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync/atomic"
)

// Pattern returns size random bytes, which are the same for the same seed.
func Pattern(seed, size int) []byte {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], uint64(seed))
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data)
	return data
}

var groups atomic.Uint32

// MulticastGroup returns the address of a group for a test's own use. The address contains the
// process id and a counter, so it differs from those of other processes and of the last 255 calls.
func MulticastGroup() string {
	pid := os.Getpid()
	serial := byte(groups.Add(1))
	return netip.AddrFrom4([4]byte{239, byte(pid>>8) & 127, byte(pid), serial}).String()
}
