package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/ping"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func requireEmbedded(t *testing.T) {
	if testenv.ProviderName() != verbs.Soft {
		t.Skip("needs the embedded provider")
	}
}

// reported returns what a report should say of the carrier.
func reported(carrier verbs.Carrier) *ping.Carrier {
	if carrier == verbs.CarrierDevice {
		return nil
	}
	return &ping.Carrier{SharedMemory: carrier == verbs.CarrierSharedMemory, Description: carrier.String()}
}

// assertPingFinds asks for too few round trips to make the connection busy.
func assertPingFinds(t *testing.T, address string, want verbs.Carrier) {
	t.Helper()
	status, out, _ := command(t, "ping", "--count", "1", "--bulk-size", "0", "--json", address)
	require.Equal(t, exitOK, status, out)
	assert.Equal(t, reported(want), decode[ping.Report](t, out).Carrier)

	_, out, _ = command(t, "ping", "--count", "1", "--bulk-size", "0", address)
	t.Log("\n" + out)
	assert.Regexp(t, `carrier +`+want.String(), out)
}

func TestPingSaysWhatCarriesABusyConnection(t *testing.T) {
	requireEmbedded(t)
	t.Setenv(testenv.CarrierVariable, "")
	startServer := func(t *testing.T, wrapper ...string) (address string) {
		server := testenv.StartUnder(t, wrapper, "rdmaloop", "ping", "--listen", testenv.ListenAddr())
		return server.WaitFor("run: rdmaloop ping")
	}
	t.Run("by default", func(t *testing.T) {
		assertPingFinds(t, startServer(t), verbs.CarrierSharedMemory)
	})
	t.Run("turned off at the server", func(t *testing.T) {
		assertPingFinds(t, startServer(t, "env", testenv.CarrierVariable+"=0"), verbs.CarrierTCPOff)
	})
	t.Run("through a relay", func(t *testing.T) {
		assertPingFinds(t, testenv.NewRelay(t, startServer(t)).Addr, verbs.CarrierTCPRelayed)
	})
}

func TestDoctorSaysWhatCarriesABusyConnection(t *testing.T) {
	for _, setting := range testenv.Forms("", "0") {
		t.Setenv(testenv.CarrierVariable, setting)
		status, out, _ := command(t, "doctor", "--json")
		require.Equal(t, exitOK, status, out)
		report := decode[doctorReport](t, out)
		require.Len(t, report.Connections, 1)
		assert.Equal(t, reported(testenv.Carrier()), report.Connections[0].Carrier)
		if testenv.ProviderName() == verbs.Soft {
			assert.Contains(t, report.connectionLines(), "a busy connection on this host uses "+testenv.Carrier().String())
		}
	}
}

func TestDoctorRefusesAnUnknownSettingOfSharedMemory(t *testing.T) {
	requireEmbedded(t)
	consult(t, []string{"env", testenv.CarrierVariable + "=yes"}, exitFailed, "shm-unknown", "unset RDMALOOP_SOFT_SHM")
}
