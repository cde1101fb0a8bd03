package loop

import (
	"context"
	"log/slog"
	"maps"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Slog returns a logger for [Config] that writes to l, at l's level.
func Slog(l *slog.Logger) *zap.Logger { return zap.New(slogCore{l.Handler()}) }

type slogCore struct{ handler slog.Handler }

func slogLevel(level zapcore.Level) slog.Level {
	const step = slog.LevelWarn - slog.LevelInfo
	return min(slog.Level(level)*step, slog.LevelError)
}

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

func (c slogCore) Enabled(level zapcore.Level) bool {
	return c.handler.Enabled(context.Background(), slogLevel(level))
}

func (c slogCore) With(fields []zapcore.Field) zapcore.Core {
	return slogCore{c.handler.WithAttrs(slogAttrs(fields))}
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
