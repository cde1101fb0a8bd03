//go:build linux

package soft

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAConnectionWithinTheHostUsesReno(t *testing.T) {
	client, server := pair(t)
	for _, e := range []*end{client, server} {
		name, err := unix.GetsockoptString(e.qp.(*qp).stream.sock.fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		require.NoError(t, err)
		assert.Equal(t, "reno", name)
	}
}
