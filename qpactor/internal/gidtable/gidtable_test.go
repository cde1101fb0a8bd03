package gidtable_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/gidtable"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// port has each of the numbered addresses in the row of its position.
func port(addresses ...int) verbs.PortInfo {
	info := verbs.PortInfo{LinkLayer: verbs.LinkEthernet}
	for row, n := range addresses {
		info.GIDs = append(info.GIDs, verbs.GIDEntry{Index: uint8(row), GID: verbs.GID{byte(n), byte(n >> 8)}})
	}
	return info
}

func TestAnAddressKeepsItsIndexWhereverItsRowGoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var table *gidtable.Table
		first := map[verbs.GID]uint8{}
		for _, addresses := range rapid.SliceOf(rapid.SliceOfDistinct(rapid.IntRange(0, 5), rapid.ID)).Draw(t, "history") {
			now := port(addresses...)
			table = table.Next(now)
			require.Len(t, table.GIDs, len(addresses))
			present := map[verbs.GID]bool{}
			for _, entry := range table.GIDs {
				if _, seen := first[entry.GID]; !seen {
					first[entry.GID] = entry.Index
				}
				require.Equal(t, first[entry.GID], entry.Index)
				row, err := table.DeviceIndex(entry.Index)
				require.NoError(t, err)
				require.Equal(t, entry.GID, now.GIDs[row].GID)
				require.Equal(t, entry.Index, table.StableIndex(row))
				present[entry.GID] = true
			}
			for gid, index := range first {
				_, err := table.DeviceIndex(index)
				if !present[gid] {
					require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
				}
			}
		}
	})
}

func TestAPortThatDoesNotChangeKeepsTheDevicesIndexes(t *testing.T) {
	var table *gidtable.Table
	for range 20 {
		table = table.Next(port(7, 7, 8, 7))
		require.Equal(t, port(7, 7, 8, 7).GIDs, table.GIDs)
		for index := range uint8(4) {
			require.Equal(t, index, table.StableIndex(index))
		}
	}
}

func TestEndlessNewAddressesDoNotDisplaceOneThatStays(t *testing.T) {
	var table *gidtable.Table
	for n := 1; n < 600; n++ {
		table = table.Next(port(0, n))
		require.Equal(t, verbs.GIDEntry{}, table.GIDs[0])
		row, err := table.DeviceIndex(table.GIDs[1].Index)
		require.NoError(t, err)
		require.EqualValues(t, 1, row)
	}
}
