package testenv

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) {
	Main(m, Role{"greeter", func() {
		fmt.Println("hello", os.Args[1])
		if os.Args[1] == "sleeper" {
			time.Sleep(time.Hour)
		}
		os.Exit(3)
	}})
}

func TestAutoMeansTheProviderUnderTest(t *testing.T) {
	p, err := verbs.Open(verbs.Auto)
	require.NoError(t, err)
	assert.Equal(t, ProviderName(), p.Name())
}

func TestChildReportsOutputAndStatus(t *testing.T) {
	CheckLeaks(t)
	child := Start(t, "greeter", "world")
	assert.Equal(t, "world", child.WaitFor("hello"))
	assert.Equal(t, 3, child.Wait())
	assert.Equal(t, 2, Start(t, "nobody").Wait())
}

func TestStoppedChildIsKilledWithTheTest(t *testing.T) {
	var child *Child
	t.Run("inner", func(t *testing.T) {
		child = Start(t, "greeter", "sleeper")
		child.WaitFor("hello")
		require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	})
	assert.Equal(t, -1, child.Wait())
}

func TestDescriptorsShowALeakedCompletionChannel(t *testing.T) {
	device := Device(t)
	before := Descriptors()
	channel, err := device.NewCompChannel()
	require.NoError(t, err)
	assert.Greater(t, len(Descriptors()), len(before))
	require.NoError(t, channel.Close())
	assert.EventuallyWithT(t, func(t *assert.CollectT) { assert.Subset(t, before, Descriptors()) }, Timeout(), time.Millisecond)
}

func TestSpecialAddressesLeaveNothing(t *testing.T) {
	CheckLeaks(t)
	assert.NotZero(t, SilentAddr(t).Port())
	assert.NotZero(t, ClosedAddr(t).Port())
}
