//go:build linux

package rc

const (
	MaxPayload       = maxPayload
	SinkSTag         = sinkSTag
	LargePayload     = largePayload
	LookAhead        = lookAhead
	MaxHeldPerStream = maxHeldPerStream
)
