package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "mckey", Main: main}) }

// group returns an address that no other process uses.
func group(last int) string {
	return fmt.Sprintf("239.%d.%d.%d", os.Getpid()>>8&127, os.Getpid()&255, last)
}

func start(t *testing.T, group, flags string) *testenv.Child {
	return testenv.Start(t, "mckey", append(strings.Fields(flags), "-m", group, "-b", testenv.Host().String())...)
}

func TestOnePublisherAndSeveralSubscribers(t *testing.T) {
	testenv.Require(t, verbs.CapMulticast)
	addr := group(1)
	subscribers := map[int]*testenv.Child{1: start(t, addr, "-C30"), 2: start(t, addr, "-C30 -c2"), 3: start(t, addr, "-C30 -c3")}
	for _, subscriber := range subscribers {
		subscriber.WaitFor("receiving data transfers")
	}
	publisher := start(t, addr, "-s -o -C30 --delay 0")

	joined := "mckey: joined dgid: ::ffff:" + addr + " mlid 0x0 sl 0\n"
	const closing = "data transfers complete\ntest complete\nreturn status 0\n"
	assert.Zero(t, publisher.Wait())
	assert.Equal(t, "mckey: starting client\nmckey: joining\n"+joined+"initiating data transfers\n"+closing, publisher.Output())
	for qps, subscriber := range subscribers {
		assert.Zero(t, subscriber.Wait())
		assert.Equal(t, "mckey: starting server\nmckey: joining\n"+strings.Repeat(joined, qps)+"receiving data transfers\n"+closing, subscriber.Output())
	}
}

func TestTimeoutSaysHowManyArrived(t *testing.T) {
	testenv.Require(t, verbs.CapMulticast)
	subscriber := start(t, group(2), "--timeout 100ms")
	assert.Equal(t, 146, subscriber.Wait())
	assert.Contains(t, subscriber.Output(), "0 of 10 datagrams arrived")
}

func TestFailures(t *testing.T) {
	if !testenv.Device(t).Info().Capabilities.Has(verbs.CapMulticast) {
		child := start(t, group(3), "")
		assert.Equal(t, 255, child.Wait())
		assert.Contains(t, child.Output(), "datagrams (UD) or multicast")
		return
	}
	for want, test := range map[string]struct {
		child  *testenv.Child
		status int
	}{
		"that is a unicast address":                               {start(t, testenv.Host().String(), ""), 255},
		"mckey: message_size 5000 is larger than active mtu 1024": {start(t, group(3), "-S5000"), 255},
		"unmapped multicast address requires binding":             {testenv.Start(t, "mckey", "-M", "ff15::1"), 1},
		"must name the group":                                     {testenv.Start(t, "mckey"), 1},
	} {
		assert.Equal(t, test.status, test.child.Wait())
		assert.Contains(t, test.child.Output(), want)
	}
}
