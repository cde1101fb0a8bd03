package loop_test

import (
	"context"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func eachConfig(t *testing.T, test func(t *testing.T, config loop.Config)) {
	for name, config := range map[string]loop.Config{
		"default": {}, "inline": {Inline: true}, "events": {Polling: loop.PollEvents},
		"adaptive": {Polling: loop.PollAdaptive}, "busy": {Polling: loop.PollBusy}, "busy inline": {Polling: loop.PollBusy, Inline: true},
	} {
		t.Run(name, func(t *testing.T) { test(t, config) })
	}
}

func TestABadConfigNamesItsField(t *testing.T) {
	for words, config := range map[string]loop.Config{
		"Config.Workers is negative": {Workers: -1}, "Config.MemoryLimit": {MemoryLimit: -1}, "Config.Polling": {Polling: 99},
		"Inline": {Inline: true, Workers: 2}, "nonsense": {Provider: "nonsense"},
	} {
		_, err := loop.New(config)
		assert.ErrorContains(t, err, words)
	}
	_, err := loop.NewGroup(-1, loop.Config{})
	assert.ErrorContains(t, err, "use 0")
}

func TestFuncsAndTimersRunInOrderAndSurviveCrashes(t *testing.T) {
	eachConfig(t, func(t *testing.T, config loop.Config) {
		core, logs := observer.New(zap.ErrorLevel)
		config.Logger = zap.New(core)
		l, order := rig.NewTidyLoop(t, config), make(chan int, 101)
		require.NoError(t, l.Do(func() { panic("boom") }))
		require.NoError(t, l.Do(runtime.Goexit))
		for i := range 100 {
			require.NoError(t, l.Do(func() { order <- i }))
		}
		assert.True(t, l.AfterFunc(time.Hour, func() { order <- -1 }).Stop())
		assert.True(t, l.AfterFunc(time.Hour, func() { order <- 100 }).Reset(time.Millisecond))
		for i := range 101 {
			require.Equal(t, i, testenv.Receive(t, order))
		}
		assert.Equal(t, 2, logs.Len())
	})
}

func TestDoIsBounded(t *testing.T) {
	l, started, release := rig.NewTidyLoop(t, loop.Config{}), make(chan struct{}), make(chan struct{})
	defer close(release)
	require.NoError(t, l.Do(func() { close(started); <-release }))
	testenv.Receive(t, started)
	for range 4096 {
		require.NoError(t, l.Do(func() {}))
	}
	require.ErrorIs(t, l.Do(func() {}), loop.ErrWouldBlock)
	assert.Equal(t, 1, l.Stats().BusyWorkers)
}

func TestWatchReportsADescriptorUntilClosed(t *testing.T) {
	eachConfig(t, func(t *testing.T, config loop.Config) {
		r, w, err := os.Pipe()
		require.NoError(t, err)
		defer r.Close()
		l, got := rig.NewTidyLoop(t, config), make(chan string, 8)
		watchers := make(chan *loop.Watcher, 1)
		watcher, err := l.Watch(int(r.Fd()), loop.Readable, func(ready loop.Readiness) {
			one := make([]byte, 1)
			if n, _ := r.Read(one); n == 0 {
				assert.NotZero(t, ready&loop.HungUp)
				assert.NoError(t, (<-watchers).Close())
				close(got)
				return
			}
			got <- string(one)
		})
		require.NoError(t, err)
		watchers <- watcher
		_, err = l.Watch(int(r.Fd()), loop.Readable, func(loop.Readiness) {})
		require.ErrorIs(t, err, os.ErrExist)

		_, err = w.WriteString("abc")
		require.NoError(t, err)
		require.NoError(t, w.Close())
		assert.Equal(t, "abc", testenv.Receive(t, got)+testenv.Receive(t, got)+testenv.Receive(t, got)+testenv.Receive(t, got))
	})
}

func TestAShutDownLoopRefusesWork(t *testing.T) {
	l := rig.NewTidyLoop(t, loop.Config{})
	require.NoError(t, l.Do(func() { l.BeginShutdown(context.Background()) }))
	testenv.Receive(t, l.Done())
	require.NoError(t, l.Close())
	require.ErrorIs(t, l.Do(func() {}), net.ErrClosed)
	_, err := l.Watch(0, loop.Readable, func(loop.Readiness) {})
	require.ErrorIs(t, err, loop.ErrClosed)
	assert.False(t, l.AfterFunc(0, func() { assert.Fail(t, "a timer ran after the end") }).Stop())
}

func TestShutdownFromACallbackEndsByItsContext(t *testing.T) {
	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	result := make(chan error)
	require.NoError(t, l.Do(func() { result <- l.Shutdown(ctx) }))
	err = testenv.Receive(t, result)
	require.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "BeginShutdown")
	testenv.Receive(t, l.Done())
}
