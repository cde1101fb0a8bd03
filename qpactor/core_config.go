package qpactor

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file has the checks and conversions that Config and EndpointConfig share.

// orNone reads a setting in which zero stands for the default, and a negative number for none. It
// returns 0 for none.
func orNone[T ~int | ~int64](value, byDefault T) T { return max(cmp.Or(value, byDefault), 0) }

// within checks a field of a config against the library's own limits.
func within(field string, value, least, most int) error {
	return errs.WithinAs[verbs.LimitError](field, value, least, most, "rdmaloop")
}

// checkDataLength checks the length of private data. In the error, field names that length, and
// carrier names what has the limit.
func checkDataLength(field string, data []byte, limit int, carrier string) error {
	return errs.WithinAs[verbs.LimitError](field, len(data), 0, limit, carrier)
}

// fitter picks sizes that a device allows. It gathers an error for each size of the user's own
// choosing that the device does not.
type fitter struct {
	device string
	err    error
}

// fit returns the chosen size or, if that is 0, the default cut down to the device's limit.
func (f *fitter) fit(field string, chosen, byDefault, limit int) int {
	f.err = errors.Join(f.err, errs.WithinAs[verbs.LimitError](field, chosen, math.MinInt, limit, f.device))
	return min(orNone(chosen, byDefault), limit)
}

// deepestSendQueue returns the device's limit on the depth of a send queue for that spec.
func deepestSendQueue(info *provider.DeviceInfo, spec queues.LinkSpec) int {
	limits := provider.QPLimits{SendSGE: spec.SendSGE, Inline: spec.Inline}
	return min(info.MaxSendDepth(provider.QPType(spec.Type), limits), info.MaxCQEntries/2)
}

// setTOS sets an id's type of service, unless that is left to the default.
func setTOS(id *cmevents.ID, tos uint8) error {
	if tos == 0 {
		return nil
	}
	return id.SetTOS(tos)
}

// setACKTimeout gives an id a Config's ACKTimeout, unless that is left to the default.
func setACKTimeout(id *cmevents.ID, timeout time.Duration) error {
	if timeout == 0 {
		return nil
	}
	if err := id.SetACKTimeout(ackExponent(timeout)); err != nil {
		return fmt.Errorf("Config.ACKTimeout: %w", err)
	}
	return nil
}

// ackExponent returns the least n for which 4.096 µs times 2ⁿ covers the timeout. To the device an
// exponent of 0 means no timeout at all, which a negative setting asks for.
func ackExponent(timeout time.Duration) uint8 {
	const unit, largest = 4096 * time.Nanosecond, 31
	if timeout < 0 {
		return 0
	}
	exponent := bits.Len64(uint64((timeout - 1) / unit))
	return uint8(min(max(exponent, 1), largest))
}
