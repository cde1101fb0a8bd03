//go:build linux

package interfaces

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
)

// world is a loop's users of one link. Whatever happens to the link, each must work again once it is back, or have been told.
type world struct {
	t       *testing.T
	random  *rand.Rand
	link    *link
	loop    *loop.Loop
	servers servers
	members []*member
	clients []*client
	words   int
}

// TestEverybodyCarriesOnOrIsToldAsTheInterfaceComesAndGoes tries more seeds with RDMALOOP_TEST_SEEDS.
func TestEverybodyCarriesOnOrIsToldAsTheInterfaceComesAndGoes(t *testing.T) {
	seeds, err := strconv.Atoi(os.Getenv("RDMALOOP_TEST_SEEDS"))
	if err != nil {
		seeds = testenv.Scale(3, 1)
	}
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			testenv.CheckLeaks(t)
			w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), link: newLink(t, subnet4)}
			w.loop = rig.NewLoop(t, loop.Config{Inline: seed%3 == 2})
			w.servers = listen(t, w.loop, w.link.addr)
			for range testenv.Scale(4, 3) {
				w.addUsers()
				w.disturb()
				w.link.restore()
				w.requireService()
			}
			for len(w.members) > 0 {
				w.closeMember()
			}
		})
	}
}

func (w *world) addUsers() {
	w.clients = append(w.clients, dial(w.t, w.loop, w.servers))
	for _, sendOnly := range []bool{false, true} {
		w.members = append(w.members, join(w.t, w.loop, w.link.addr, group4, mcast.JoinConfig{SendOnly: sendOnly}))
	}
}

// disturb takes steps that do not wait for the loop to notice the one before. The first of them breaks the link.
func (w *world) disturb() {
	steps := []struct {
		name string
		take func()
	}{
		{"delete", w.link.delete}, {"set down", w.link.setDown}, {"remove the address", w.link.removeAddress},
		{"restore", w.link.restore}, {"talk", w.talk}, {"close a member", w.closeMember}, {"close a client", w.closeClient},
	}
	const breakages = 3
	choices := breakages
	for range 2 + w.random.IntN(5) {
		step := steps[w.random.IntN(choices)]
		w.t.Log(step.name)
		step.take()
		choices = len(steps)
	}
}

func (w *world) talk() {
	for range 20 {
		for _, m := range w.members {
			m.say("noise")
		}
		// The link may be broken, so these may fail.
		for _, c := range w.clients {
			_ = c.conn.Send([]byte("noise"))
			_ = c.endpoint.Send(c.endpoint.Peer(), []byte("noise"))
		}
	}
}

// closeMember also checks that each of the member's datagrams has left or been reported.
func (w *world) closeMember() {
	if len(w.members) == 0 {
		return
	}
	i := w.random.IntN(len(w.members))
	m := w.members[i]
	w.members = slices.Delete(w.members, i, i+1)
	require.NoError(w.t, m.Endpoint().Close())
	require.NoError(w.t, testenv.Receive(w.t, m.closed))
	stats := m.Endpoint().Stats()
	assert.Equal(w.t, m.accepted.Load(), stats.DatagramsSent+stats.Unsent)
	assert.Equal(w.t, stats.Unsent, m.errors.Load())
}

func (w *world) closeClient() {
	if len(w.clients) > 0 {
		w.clients[0].conn.Abort(nil)
		w.clients[0].endpoint.Abort(nil)
		w.clients = w.clients[1:]
	}
}

func (w *world) newWord() string {
	w.words++
	return fmt.Sprint("word ", w.words)
}

// requireService checks the old users against new ones, so that two which are broken alike cannot pass.
func (w *world) requireService() {
	witness := join(w.t, w.loop, w.link.addr, group4, mcast.JoinConfig{})
	for _, m := range w.members {
		requireHeard(w.t, m, witness, w.newWord())
		if !m.sendOnly {
			requireHeard(w.t, witness, m, w.newWord())
		}
	}
	require.NoError(w.t, witness.Endpoint().Close())
	require.NoError(w.t, testenv.Receive(w.t, witness.closed))
	for _, c := range append(w.clients, dial(w.t, w.loop, w.servers)) {
		c.requireServed(w.t, w.newWord())
	}
}
