package promises

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestASendThatTheDeviceRefusesEndsItsActorWithThatCause(t *testing.T) {
	for _, k := range []kind{
		{"managed", func(t *testing.T, l *loop.Loop, on callbacks) subject { return openConn(t, l, qpactor.Config{}, on) }},
		{"raw", func(t *testing.T, l *loop.Loop, on callbacks) subject {
			return openConn(t, l, qpactor.Config{Raw: true}, on)
		}},
		{"UD", func(t *testing.T, l *loop.Loop, on callbacks) subject {
			return openEndpoint(t, l, qpactor.EndpointConfig{RecvDepth: 8}, on)
		}},
	} {
		t.Run(k.name, func(t *testing.T) {
			stack, name := rig.Faulty(t, faulty.Config{})
			refusal, closed := errors.New("no more sends"), make(chan error, 1)
			s := k.open(t, rig.NewLoop(t, loop.Config{Provider: name}), callbacks{onData: func(lent) {}, onClose: func(err error) { closed <- err }})
			stack.SetHook(func(call faulty.Call) error {
				if call == faulty.PostSend {
					return refusal
				}
				return nil
			})
			require.NoError(t, s.send([]byte("refused")))
			require.ErrorIs(t, testenv.Receive(t, closed), refusal)
		})
	}
}
