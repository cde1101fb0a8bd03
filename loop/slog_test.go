package loop_test

import (
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/loop"
)

func TestSlogGetsTheLevelsMessagesAndFields(t *testing.T) {
	var out strings.Builder
	withoutTime := func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}
	log := loop.Slog(slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{ReplaceAttr: withoutTime}))).With(zap.Int("loop", 1))
	log.Debug("below the handler's level")
	log.Info("opened", zap.Uint32("qp", 7), zap.Error(nil))
	log.Warn("closed", zap.Error(errors.New("two\nlines")))
	log.DPanic("worse than an error")
	assert.Equal(t, `level=INFO msg=opened loop=1 qp=7
level=WARN msg=closed loop=1 error="two\nlines"
level=ERROR msg="worse than an error" loop=1
`, out.String())
}
