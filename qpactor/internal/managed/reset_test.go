package managed_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

func returning(controlCredits uint8) []byte {
	return frame(wire.Header{Kind: wire.Control, ControlCredits: controlCredits}, 0)
}

func TestAResetSendsNoEndAndIsCompleteOnceItsPingIsAnswered(t *testing.T) {
	s := newSession()
	s.Ping()
	nextControl(t, s)
	s.EndInReset()
	s.End(true)
	assert.EqualValues(t, wire.Ping, nextControl(t, s).Value)
	assert.True(t, s.EndStamped())

	receive(t, s, returning(1))
	assert.False(t, s.Complete(), "that answered the earlier ping")
	s.Ping()
	nextControl(t, s)
	receive(t, s, returning(1))
	assert.True(t, s.Delivered())
	assert.True(t, s.Complete(), "a later ping need not be answered")
}

func TestAnEndThatIsOnItsWayDoesNotBecomeAReset(t *testing.T) {
	s := newSession()
	s.End(false)
	s.EndInReset()
	s.End(true)
	assert.EqualValues(t, wire.End|wire.Leave, nextControl(t, s).Value)
}
