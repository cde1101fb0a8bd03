package loop

import (
	"context"
	"log/slog"
	"maps"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Slog returns a logger for [Config] that writes to logger, and keeps to that logger's level.
func Slog(logger *slog.Logger) *zap.Logger { return zap.New(slogCore{handler: logger.Handler()}) }

// slogCore is a zapcore.Core that hands each entry to a slog.Handler.
type slogCore struct{ handler slog.Handler }

func (c slogCore) Enabled(level zapcore.Level) bool {
	return c.handler.Enabled(context.Background(), slogLevel(level))
}

func (c slogCore) With(fields []zapcore.Field) zapcore.Core {
	return slogCore{handler: c.handler.WithAttrs(slogAttrs(fields))}
}

func (c slogCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

func (c slogCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	record := slog.NewRecord(entry.Time, slogLevel(entry.Level), entry.Message, 0)
	record.AddAttrs(slogAttrs(fields)...)
	return c.handler.Handle(context.Background(), record)
}

func (slogCore) Sync() error { return nil }

// slogLevel converts a level. Both packages have Info at 0, but slog's levels are further apart,
// and it has none above Error.
func slogLevel(level zapcore.Level) slog.Level {
	const spacing = slog.LevelWarn - slog.LevelInfo
	return min(slog.Level(level)*spacing, slog.LevelError)
}

// slogAttrs converts fields. One field can encode as several keys, which are sorted to give them a
// fixed order.
func slogAttrs(fields []zapcore.Field) (attrs []slog.Attr) {
	for _, field := range fields {
		encoded := zapcore.NewMapObjectEncoder()
		field.AddTo(encoded)
		for _, key := range slices.Sorted(maps.Keys(encoded.Fields)) {
			attrs = append(attrs, slog.Any(key, encoded.Fields[key]))
		}
	}
	return attrs
}
