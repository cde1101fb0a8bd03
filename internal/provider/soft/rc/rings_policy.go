//go:build linux

package rc

import (
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// RingsVariable is the environment variable that chooses a [RingPolicy].
const RingsVariable = "RDMALOOP_SOFT_SHM"

// RingPolicy says when a connection's bytes go through shared rings. Unless either end says never,
// the server's policy decides.
type RingPolicy uint8

// A connection never has rings, has them while it is busy, or has them from its start to its end.
const (
	RingsNever RingPolicy = iota
	RingsWhileBusy
	RingsAlways
)

// RingPolicyFromEnvironment returns the policy that RingsVariable asks for.
func RingPolicyFromEnvironment() (RingPolicy, error) {
	switch value := os.Getenv(RingsVariable); value {
	case "", "1":
		return RingsWhileBusy, nil
	case "0":
		return RingsNever, nil
	case "always":
		return RingsAlways, nil
	default:
		return RingsNever, errs.Invalid("%s is %q; set it to 0, 1 or always", RingsVariable, value)
	}
}

// RingLimits decide which connections are worth rings. Traffic is counted in transfers. Each read
// or write is one, and one more for every bytesPerTransfer that it moves.
type RingLimits struct {
	// Max is how many of the device's connections may have rings at once.
	Max int
	// A connection gets rings when it makes BusyTransfers within BusyTime. Over TCP, that many cost
	// several times as much as making and freeing the rings.
	BusyTransfers uint32
	BusyTime      time.Duration
	// A connection gives its rings up when it makes fewer than IdleTransfers within IdleTime.
	IdleTransfers uint32
	IdleTime      time.Duration
}

const (
	bytesPerTransfer = 32 << 10
	// descriptorShare keeps the rings from using up descriptors that connections need. At most one
	// connection has rings for this many descriptors that the process may open.
	descriptorShare = 16
)

// trafficMeter counts a stream's transfers since some moment. It reads no clock.
type trafficMeter struct {
	transfers uint32
	since     time.Time
}

func (m *trafficMeter) count(bytes int) { m.transfers += 1 + uint32(bytes)/bytesPerTransfer }

func (m *trafficMeter) restart(now time.Time) { *m = trafficMeter{since: now} }
