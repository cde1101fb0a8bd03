package main

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "nvmet", Main: main}) }

func startProgram(t *testing.T, flags ...string) *testenv.Child {
	return testenv.Start(t, "nvmet", append([]string{"-listen", testenv.ListenAddr(), "-nqn", testNQN}, flags...)...)
}

func TestAFileOutlivesAKillAndSIGTERMStopsCleanly(t *testing.T) {
	path, data := filepath.Join(t.TempDir(), "disk"), testenv.Pattern(1, 64<<10)
	program := startProgram(t, "-file", path, "-size", "1")
	h, q := attach(t, program.WaitFor("listening"))
	identity := h.get(h.admin, identify(3, 1), 4096)
	q.must(h.offering(writeAt(0, len(data)), data))
	q.must(flushAll())
	require.NoError(t, program.Process.Kill())
	program.Wait()

	program = startProgram(t, "-file", path)
	h, q = attach(t, program.WaitFor("listening"))
	assert.Equal(t, identity, h.get(h.admin, identify(3, 1), 4096))
	assert.True(t, bytes.Equal(data, h.read(q, 0, len(data))))
	q.must(writeAt(2047, 512).carrying(data[:512]))

	require.NoError(t, program.Process.Signal(syscall.SIGTERM))
	assert.NoError(t, testenv.Receive(t, q.closed))
	assert.Zero(t, program.Wait())
	assert.Contains(t, program.Output(), "stopped\n")
	want := make([]byte, 1<<20)
	copy(want, data)
	copy(want[2047*512:], data)
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got))
}

func TestANamespaceThatLeavesNoRoomForQueuesIsCopied(t *testing.T) {
	program := startProgram(t, "-size", "5", "-pin", "7")
	assert.Contains(t, program.WaitFor("data will be copied"), "out of registered memory")
	h, q := attach(t, program.WaitFor("listening"))
	data := testenv.Pattern(1, 1<<20)
	q.must(h.offering(writeAt(1, len(data)), data))

	// Deep queues take the memory that is left, and those who are in can still work.
	var err error
	for deep := 0; err == nil; deep++ {
		require.Less(t, deep, 7, "queues of over 1 MiB each")
		config := qpactor.Config{Raw: true, PrivateData: queueRequest(2, 128)}
		_, err = qpactor.Dial(testenv.Context(t), h.loop, h.address, config, qpactor.Handler{})
	}
	var rejected *cmevents.RejectError
	require.ErrorAs(t, err, &rejected)
	assert.EqualValues(t, 6, le.Uint16(rejected.PrivateData[2:]), "no resources")
	assert.True(t, bytes.Equal(data, h.read(q, 1, len(data))))
}

func TestMemoryIsANewNamespaceEachTime(t *testing.T) {
	_, first := startTarget(t)
	_, second := startTarget(t)
	assert.NotEqual(t, first.uuid, second.uuid)
}

func TestAFileThatCannotBeServedIsLeftAlone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	_, err := newFileNamespace(path, 0, testNQN)
	assert.ErrorIs(t, err, os.ErrNotExist)

	require.NoError(t, os.WriteFile(path, []byte("notes"), 0o600))
	_, err = newFileNamespace(path, 0, testNQN)
	assert.ErrorContains(t, err, "whole blocks")
	_, err = newFileNamespace(path, 1<<20, testNQN)
	assert.ErrorContains(t, err, "leave out -size")
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, "notes", string(content))

	ns, err := newFileNamespace(path+"2", 1<<20, testNQN)
	require.NoError(t, err)
	_, err = newFileNamespace(path+"2", 0, testNQN)
	assert.ErrorContains(t, err, "another target")
	assert.NoError(t, ns.close())
}

func TestBadFlagsAreExplained(t *testing.T) {
	for want, change := range map[string]func(*options){
		"give -listen":    func(o *options) { o.listen = "" },
		"-size or -file":  func(o *options) { o.sizeMiB = 0 },
		"must begin with": func(o *options) { o.nqn = "disk" },
		"discovery":       func(o *options) { o.nqn = discoveryNQN },
		"-size and -pin":  func(o *options) { o.sizeMiB = 1 << 44 },
		"needs -file":     func(o *options) { o.uuid[0] = 1 },
		"-queues":         func(o *options) { o.queues = 0 },
	} {
		o := options{listen: testenv.ListenAddr(), nqn: testNQN, sizeMiB: 1, queues: 1, loops: 1}
		require.NoError(t, o.validate(nil))
		change(&o)
		assert.ErrorContains(t, o.validate(nil), want)
	}
}
