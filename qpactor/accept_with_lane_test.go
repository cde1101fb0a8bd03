package qpactor_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// listenForTenant accepts each peer that brings private data on a second loop, which has not opened the device, and greets it.
// The outcome of that loop's opening is left to open.
func listenForTenant(t *testing.T, config loop.Config, tenant qpactor.Handler, open func() error) (address string) {
	stack, name := rig.Faulty(t, faulty.Config{})
	config.Provider = name
	front, second := rig.NewLoop(t, config), rig.NewLoop(t, config)
	address = rig.Listen(t, front, qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		options := qpactor.AcceptOptions{}
		if len(r.PrivateData()) > 0 {
			options = qpactor.AcceptOptions{Loop: second, Handler: &tenant}
		}
		c, err := r.AcceptWith(options)
		if assert.NoError(t, err) {
			assert.NoError(t, c.Send(make([]byte, 5000)))
		}
	}})
	// This has the first loop open the device.
	rig.Dial(t, rig.NewLoop(t, loop.Config{}), address, qpactor.Config{}, qpactor.Handler{})
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.NewPD {
			return open()
		}
		return nil
	})
	return address
}

var forTenant = qpactor.Config{PrivateData: []byte("tenant")}

func TestAcceptWithHoldsUpNobodyWhileItsLoopOpensTheDevice(t *testing.T) {
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		opening, proceed := make(chan struct{}), make(chan struct{})
		if !config.Inline {
			config.Workers = 1
		}
		address := listenForTenant(t, config, qpactor.Handler{}, func() error {
			close(opening)
			select {
			case <-proceed:
			case <-t.Context().Done():
			}
			return nil
		})
		clients, greetings, dialled := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), make(chan error, 1)
		go func() {
			_, err := qpactor.Dial(t.Context(), clients, address, forTenant, greetings.Handler())
			dialled <- err
		}()
		testenv.Receive(t, opening)
		rig.Dial(t, clients, address, qpactor.Config{}, qpactor.Handler{})

		close(proceed)
		require.NoError(t, testenv.Receive(t, dialled))
		assert.Len(t, testenv.Receive(t, greetings.Messages), 5000)
	})
}

func TestALoopThatCannotOpenTheDeviceAfterAcceptWithTellsBothEnds(t *testing.T) {
	ends, failures := rig.NewRecorder(), make(chan error, 1)
	failures <- syscall.ENOMEM
	close(failures)
	address := listenForTenant(t, loop.Config{}, ends.Handler(), func() error { return <-failures })
	clients := rig.NewLoop(t, loop.Config{})
	_, err := qpactor.Dial(testenv.Context(t), clients, address, forTenant, qpactor.Handler{})
	require.ErrorIs(t, err, qpactor.ErrOverloaded)
	require.ErrorIs(t, testenv.Receive(t, ends.Closed), syscall.ENOMEM)
	rig.Dial(t, clients, address, forTenant, qpactor.Handler{})
}
