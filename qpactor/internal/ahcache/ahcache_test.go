package ahcache_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestEvictsOnlyTheLongestUnused(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		limit := rapid.IntRange(1, 4).Draw(t, "limit")
		cache, live := ahcache.New(limit), map[uint16]*verbs.AH{}
		var uses []*ahcache.Entry
		var idle []*verbs.AH
		t.Repeat(map[string]func(*rapid.T){
			"use": func(t *rapid.T) {
				path := verbs.AHAttr{DestLID: rapid.Uint16Range(0, 7).Draw(t, "path")}
				if entry := cache.Use(&path); entry != nil {
					require.Same(t, live[path.DestLID], entry.AH)
					uses, idle = append(uses, entry), slices.DeleteFunc(idle, func(ah *verbs.AH) bool { return ah == entry.AH })
					return
				}
				require.NotContains(t, live, path.DestLID)
				entry, evicted := cache.Add(path)
				switch {
				case len(live) < limit:
					require.Nil(t, evicted)
				case len(idle) == 0:
					require.Nil(t, entry)
					return
				default:
					require.Same(t, idle[0], evicted)
					idle = idle[1:]
					for lid, ah := range live {
						if ah == evicted {
							delete(live, lid)
						}
					}
				}
				entry.AH = new(verbs.AH)
				uses, live[path.DestLID] = append(uses, entry), entry.AH
			},
			"release": func(t *rapid.T) {
				if len(uses) == 0 {
					t.Skip("nothing is in use")
				}
				i := rapid.IntRange(0, len(uses)-1).Draw(t, "use")
				entry := uses[i]
				cache.Release(entry)
				if uses = slices.Delete(uses, i, i+1); !slices.Contains(uses, entry) {
					idle = append(idle, entry.AH)
				}
			},
			"": func(t *rapid.T) { require.Equal(t, len(live), cache.Len()) },
		})
		require.Len(t, cache.TakeAll(), len(live))
	})
}

func TestAnExpiredHandleIsGivenUpOnceAndOnlyWhenUnused(t *testing.T) {
	cache := ahcache.New(4)
	add := func(lid uint16) *ahcache.Entry {
		require.Nil(t, cache.Use(&verbs.AHAttr{DestLID: lid}))
		entry, _ := cache.Add(verbs.AHAttr{DestLID: lid})
		entry.AH = new(verbs.AH)
		return entry
	}
	requireOnly := func(want *ahcache.Entry, got []*verbs.AH) {
		require.Len(t, got, 1)
		require.Same(t, want.AH, got[0])
	}
	idle, busy := add(1), add(2)
	cache.Release(idle)
	cache.ExpireAll()
	requireOnly(idle, cache.TakeExpired())

	successor := add(2)
	require.Nil(t, cache.TakeExpired())
	cache.Release(busy)
	requireOnly(busy, cache.TakeExpired())
	require.Same(t, successor, cache.Use(&verbs.AHAttr{DestLID: 2}))
	cache.ExpireAll()
	requireOnly(successor, cache.TakeAll())
}

func TestAPinnedHandleIsOutsideTheLimitAndDoesNotAge(t *testing.T) {
	cache := ahcache.New(1)
	path := func(lid uint16) verbs.AHAttr { return verbs.AHAttr{DestLID: lid} }
	add := func(lid uint16) (made, evicted *verbs.AH) {
		entry, evicted := cache.Add(path(lid))
		entry.AH = new(verbs.AH)
		cache.Release(entry)
		return entry.AH, evicted
	}
	cache.Pin(path(1))
	cache.Pin(path(1))
	pinnedFirst, _ := add(1)
	add(2)
	cache.Pin(path(2))
	ordinary, evicted := add(3)
	require.Nil(t, evicted)
	_, evicted = add(4)
	require.Same(t, ordinary, evicted)

	cache.Unpin(path(1))
	require.Empty(t, cache.TakeExpired(), "one pin is left")
	cache.Unpin(path(1))
	require.Same(t, pinnedFirst, cache.TakeExpired()[0], "the limit has no room for it")
	cache.ExpireUnpinned()
	require.Len(t, cache.TakeExpired(), 1)
	require.Equal(t, 1, cache.Len())
	require.Len(t, cache.TakeAll(), 1)
}
