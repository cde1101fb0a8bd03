package selftest

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// only runs one check against a server with that handler.
func only(t *testing.T, name string, handler qpactor.Handler) Result {
	l := rig.NewLoop(t, loop.Config{})
	report := Run(testenv.Context(t), l, Config{
		Address: rig.Listen(t, l, serverConfig(), handler), Timeout: testenv.Timeout(), Connections: 3,
		Skip: slices.DeleteFunc(Optional(), func(other string) bool { return other == name }),
	}, console.Console{Out: t.Output()})
	result := report.Checks[slices.IndexFunc(report.Checks, func(r Result) bool { return r.Name == name })]
	assert.Equal(t, result.Outcome != Failed, report.Passed())
	return result
}

func TestOneWrongBitInAMessageIsFound(t *testing.T) {
	for name, damaged := range map[string]func(size int) bool{
		"messages":    func(size int) bool { return size == 81 },
		"bursts":      func(size int) bool { return size > 1000 },
		"connections": func(size int) bool { return size > 1000 },
		"immediate":   func(size int) bool { return size > 1000 },
	} {
		t.Run(name, func(t *testing.T) {
			if name == "immediate" {
				testenv.Require(t, verbs.CapSendImmediate)
			}
			s := newServer()
			h := s.handler()
			h.OnMessage = func(c *qpactor.Conn, m qpactor.Message) {
				if damaged(len(m.Data)) {
					m.Data[80] ^= 1
				}
				s.onMessage(c, m)
			}
			result := only(t, name, h)
			assert.Equal(t, Failed, result.Outcome)
			assert.Contains(t, result.Detail, "wrong bytes from offset 80")
		})
	}
}

func TestOneWrongBitInARegionIsFound(t *testing.T) {
	for name, c := range map[string]struct {
		offset int
		needs  verbs.Capabilities
		words  string
	}{
		"read":    {4093, 0, "a READ of 1 bytes at offset 4093"},
		"write":   {regionSize - 1, 0, "does not hold what it should"},
		"atomics": {64, verbs.CapAtomics, "fetch-add found"},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.Require(t, c.needs)
			s := newServer()
			h := s.handler()
			h.OnMessage = func(conn *qpactor.Conn, m qpactor.Message) {
				if request(m.Data[0]) != askRegion {
					s.onMessage(conn, m)
					return
				}
				sc := qpactor.State[serverConn](conn)
				descriptor, err := sc.exposeRegion(conn)
				if assert.NoError(t, err) {
					sc.region.Bytes()[c.offset] ^= 1
					abortOn(conn, conn.Send(append([]byte{answerOK}, descriptor...)))
				}
			}
			result := only(t, name, h)
			assert.Equal(t, Failed, result.Outcome)
			assert.Contains(t, result.Detail, c.words)
		})
	}
}

func TestALostRejectionReasonIsFound(t *testing.T) {
	h := newServer().handler()
	admit := h.OnRequest
	h.OnRequest = func(r *qpactor.Request) {
		if len(r.PrivateData()) > len(hello) {
			admit(r)
		}
	}
	assert.Equal(t, Failed, only(t, "reject", h).Outcome)
}

func TestAnEndWithTheWrongCauseIsFound(t *testing.T) {
	h := newServer().handler()
	ended := h.OnClose
	h.OnClose = func(c *qpactor.Conn, _ error) { ended(c, nil) }
	assert.Contains(t, only(t, "teardown", h).Detail, "the server saw 12 clean ends and 0 failures")
}

func TestAnotherProgramIsToldApart(t *testing.T) {
	result := only(t, connectCheck, qpactor.Handler{OnMessage: rig.Echo})
	assert.Equal(t, Result{connectCheck, Failed, result.Took, `what listens there is not "rdmaloop selftest --listen" of a matching version`}, result)
}

func TestTheServerGivesAConnectionOneResource(t *testing.T) {
	l, ctx := rig.NewLoop(t, loop.Config{}), testenv.Context(t)
	r := &runner{loop: l, Config: Config{Address: rig.Listen(t, l, serverConfig(), newServer().handler()), Timeout: time.Hour}}
	cl, err := r.dial(ctx)
	require.NoError(t, err)
	for _, step := range []struct {
		asked request
		ok    bool
	}{{askChecksum, false}, {'?', false}, {askRegion, true}, {askRegion, false}, {askChecksum, true}} {
		_, err := cl.ask(ctx, step.asked)
		assert.Equal(t, step.ok, err == nil, "%c: %v", step.asked, err)
	}
}
