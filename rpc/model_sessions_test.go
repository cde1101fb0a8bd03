package rpc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmatest"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// This file is the model's sessions, rails and spreading. Each client's credential is its index.
// Every call of a session pushes a notice, which has the session's number and its own.

type modelClient struct {
	*rpc.Client
	config        rpc.ClientConfig
	notices, ends atomic.Uint64
	// lastNotice maps the number of each session to that of its latest notice.
	lastNotice sync.Map
}

// sessionLog has every session that a server has admitted.
type sessionLog struct {
	mu  sync.Mutex
	all []*rpc.Session
}

// sessionState is what the model keeps in a session.
type sessionState struct {
	admissions     atomic.Int32
	client, number int

	mu      sync.Mutex
	notices uint32
}

func (w *world) connect(l *loop.Loop, config rpc.ClientConfig, addresses ...string) {
	c := &modelClient{config: config}
	index := len(w.clients)
	config.Credential = func(context.Context, rpc.Peer) ([]byte, error) { return []byte{byte(index)}, nil }
	config.OnNotice = func(_ rpc.Peer, notice []byte) {
		session, number := binary.BigEndian.Uint32(notice), binary.BigEndian.Uint32(notice[4:])
		previous, _ := c.lastNotice.LoadOrStore(session, uint32(0))
		assert.Equal(w.t, number-1, previous, "a notice was lost, repeated or overtaken")
		c.lastNotice.Store(session, number)
		c.notices.Add(1)
	}
	config.OnSessionEnd = func(rpc.Peer, error) { c.ends.Add(1) }
	c.Client = connect(w.t, l, config, addresses...)
	w.clients = append(w.clients, c)
}

func (w *world) clientOf(call int) *modelClient { return w.clients[call%len(w.clients)] }

func (w *world) admit(session *rpc.Session, credential []byte) error {
	state := rpc.State[sessionState](session)
	assert.EqualValues(w.t, 1, state.admissions.Add(1))
	w.sessions.mu.Lock()
	defer w.sessions.mu.Unlock()
	state.client, state.number = int(credential[0]), len(w.sessions.all)
	w.sessions.all = append(w.sessions.all, session)
	return nil
}

func (w *world) checkSession(r *record, session *rpc.Session) {
	state := rpc.State[sessionState](session)
	assert.EqualValues(w.t, 1, state.admissions.Load())
	assert.Equal(w.t, r.number%len(w.clients), state.client, "call %d came in another client's session", r.number)
	state.mu.Lock()
	defer state.mu.Unlock()
	notice := binary.BigEndian.AppendUint32(nil, uint32(state.number))
	if session.Notify(binary.BigEndian.AppendUint32(notice, state.notices+1)) == nil {
		state.notices++
	}
}

// liveSessions returns the sessions that have not ended.
func (w *world) liveSessions() (live []*rpc.Session) {
	w.sessions.mu.Lock()
	defer w.sessions.mu.Unlock()
	for _, session := range w.sessions.all {
		if session.Context().Err() == nil {
			live = append(live, session)
		}
	}
	return live
}

func (w *world) endAnySession(dice *rand.Rand) {
	if live := w.liveSessions(); len(live) > 0 {
		live[dice.IntN(len(live))].End(errors.New("as the model asked"))
	}
}

// bothEndsOf returns the ends of all a client's connections.
func (w *world) bothEndsOf(client int) []*qpactor.Conn {
	ends := rpc.ConnsOf(w.clients[client].Client)
	for _, session := range w.liveSessions() {
		if rpc.State[sessionState](session).client == client {
			ends = append(ends, rpc.ServerConnsOf(session)...)
		}
	}
	return ends
}

func breakOne(dice *rand.Rand, ends []*qpactor.Conn) {
	if len(ends) > 0 {
		_ = rdmatest.Break(ends[dice.IntN(len(ends))]) // It fails only if the connection has not opened.
	}
}

func (w *world) breakAnyConn(dice *rand.Rand) {
	breakOne(dice, w.bothEndsOf(dice.IntN(len(w.clients))))
}

// breakOneOfSeveralConns waits until a client has all its connections, and then breaks one.
func (w *world) breakOneOfSeveralConns(dice *rand.Rand) {
	index := dice.IntN(len(w.clients))
	client := w.clients[index]
	var ends []*qpactor.Conn
	testenv.Eventually(w.t, func() bool {
		ends = w.bothEndsOf(index)
		return w.isWhole(client) && len(ends) == 2*client.Stats().Conns
	})
	lost := client.Stats().ConnsLost
	breakOne(dice, ends)
	testenv.Eventually(w.t, func() bool { return client.Stats().ConnsLost > lost })
}

// isWhole reports whether a client has all the servers and rails that it should.
func (w *world) isWhole(client *modelClient) bool {
	servers := 1
	if client.config.Spread {
		servers = len(w.servers)
	}
	stats := client.Stats()
	hasRails := stats.Rails == servers*w.rails && stats.Conns == servers+stats.Rails
	return len(client.Peers()) == servers && (hasRails || client.config.Rails == 0)
}

// checkSessionsHaveEnded is called once the servers have shut down.
func (w *world) checkSessionsHaveEnded() {
	assert.Empty(w.t, w.liveSessions())
	for _, client := range w.clients {
		testenv.Eventually(w.t, func() bool { return client.ends.Load() >= client.Stats().Sessions })
		assert.Positive(w.t, client.notices.Load())
	}
}

// checkSessionsHaveLasted is for a world that has lost only single connections.
func (w *world) checkSessionsHaveLasted() {
	for _, client := range w.clients {
		assert.Zero(w.t, client.ends.Load(), "a session did not outlive the loss of a connection")
	}
	for _, session := range w.liveSessions() {
		state := rpc.State[sessionState](session)
		if w.clients[state.client].config.Spread {
			state.mu.Lock()
			assert.Positive(w.t, state.notices, "a spreading client left a server out")
			state.mu.Unlock()
		}
	}
}
