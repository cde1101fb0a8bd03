package ping

import (
	"context"
	"time"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// Carrier says what moves the bytes of a busy connection.
type Carrier struct {
	SharedMemory bool `json:"shared_memory"`
	// Description names the carrier, and gives the reason if it is TCP.
	Description string `json:"description"`
}

// FindCarrier keeps the connection busy with round trips of one byte, until the embedded provider
// has moved it to shared memory or knows why it cannot. It returns nil on a device.
func (c *Client) FindCarrier(ctx context.Context) (*Carrier, error) {
	// The provider judges a connection by a second of its traffic, so one that is too slow to count
	// as busy within the limit never will.
	const size, count, limit = 1, 32, 3 * time.Second
	deadline := time.Now().Add(limit)
	carrier := c.conn.Stats().Carrier
	for carrier == verbs.CarrierTCPUntilBusy && time.Now().Before(deadline) {
		if _, err := c.RoundTrips(ctx, size, count, time.Until(deadline), NoProgress); err != nil {
			return nil, err
		}
		carrier = c.conn.Stats().Carrier
	}
	if carrier == verbs.CarrierDevice {
		return nil, nil
	}
	return &Carrier{SharedMemory: carrier == verbs.CarrierSharedMemory, Description: carrier.String()}, nil
}
