package conformance

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const mappingSize = 128 << 10

func mapped(t *testing.T, fd, protection, flags int) []byte {
	mem, err := unix.Mmap(fd, 0, mappingSize, protection, flags)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(mem)) })
	return mem
}

func mappedFile(t *testing.T, protection int) ([]byte, *os.File) {
	file := own(os.Create(filepath.Join(t.TempDir(), "region"))).in(t)
	require.NoError(t, errOf(file.Write(pattern(mappingSize, 1))))
	return mapped(t, int(file.Fd()), protection, unix.MAP_SHARED), file
}

func TestMemoryIsRegisteredOnlyForWhatItAllows(t *testing.T) {
	withMiddle := func(protection int) []byte {
		mem := mapped(t, -1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		require.NoError(t, unix.Mprotect(mem[mappingSize/2:][:os.Getpagesize()], protection))
		return mem
	}
	readOnlyFile, _ := mappedFile(t, unix.PROT_READ)
	writableFile, _ := mappedFile(t, unix.PROT_READ|unix.PROT_WRITE)
	shortFile, file := mappedFile(t, unix.PROT_READ|unix.PROT_WRITE)
	require.NoError(t, file.Truncate(mappingSize/2))
	e := newEnd(t)
	for name, c := range map[string]struct {
		mem         []byte
		read, write bool
	}{
		"a Go slice":           {make([]byte, mappingSize)[3:], true, true},
		"a writable file":      {writableFile, true, true},
		"a read-only file":     {readOnlyFile, true, false},
		"one read-only page":   {withMiddle(unix.PROT_READ), true, false},
		"one forbidden page":   {withMiddle(unix.PROT_NONE), false, false},
		"past the end of file": {shortFile, false, false},
	} {
		for access, allowed := range map[verbs.Access]bool{verbs.AccessRemoteRead: c.read, verbs.AccessLocalWrite: c.write, allRights: c.write} {
			mr, err := e.pd.Register(c.mem, access)
			if err == nil {
				require.NoError(t, mr.Close())
			}
			if allowed {
				assert.NoError(t, err, "%s, for %s", name, access)
			} else {
				assert.ErrorIs(t, err, syscall.EFAULT, "%s, for %s", name, access)
			}
		}
	}
}

func TestMemoryThatGoesAwayEndsTheConnectionAndNotTheProcess(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapPinsMemory) {
		t.Skip("pinned pages stay")
	}
	aimed := func(opcode verbs.Opcode, size int) func(owner, peer *end, mr *verbs.MR) {
		return func(_, peer *end, mr *verbs.MR) {
			peer.post(verbs.SendWR{Opcode: opcode, SGEs: peer.span(0, size), Remote: mr.Remote()})
		}
	}
	from := func(opcode verbs.Opcode, size int) func(owner, peer *end, mr *verbs.MR) {
		return func(owner, peer *end, mr *verbs.MR) {
			owner.post(verbs.SendWR{Opcode: opcode, SGEs: []verbs.SGE{mr.SGE(0, size)}, Remote: peer.mr.Remote()})
		}
	}
	for name, use := range map[string]func(owner, peer *end, mr *verbs.MR){
		"the peer's WRITE":      aimed(verbs.OpWrite, 8),
		"the peer's small READ": aimed(verbs.OpRead, 8),
		"the peer's large READ": aimed(verbs.OpRead, mappingSize),
		"the peer's atomic":     aimed(verbs.OpFetchAdd, 8),
		"a small WRITE from it": from(verbs.OpWrite, 8),
		"a large WRITE from it": from(verbs.OpWrite, mappingSize),
		"a READ into it":        from(verbs.OpRead, mappingSize),
		"a receive": func(owner, peer *end, mr *verbs.MR) {
			owner.postRecv(1, []verbs.SGE{mr.SGE(0, 8)})
			peer.post(verbs.SendWR{SGEs: peer.span(0, 8)})
		},
	} {
		for _, how := range []string{"truncated", "protected"} {
			t.Run(name+", "+how, func(t *testing.T) {
				mem, file := mappedFile(t, unix.PROT_READ|unix.PROT_WRITE)
				owner, peer := connected(t)
				mr := own(owner.pd.Register(mem, allRights)).in(t)
				if how == "truncated" {
					require.NoError(t, file.Truncate(0))
				} else {
					require.NoError(t, unix.Mprotect(mem[:os.Getpagesize()], unix.PROT_NONE))
				}
				use(owner, peer, mr)
				event := owner.nextEvent()
				require.Equal(t, cmevents.EventDisconnected, event.Type)
				assert.Error(t, event.Err)
			})
		}
	}
}

func TestALargeSendSurvivesTheLossOfItsLaterPages(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapPinsMemory) {
		t.Skip("pinned pages stay")
	}
	mem, file := mappedFile(t, unix.PROT_READ)
	owner, peer := connected(t)
	mr := own(owner.pd.Register(mem, 0)).in(t)
	require.NoError(t, file.Truncate(mappingSize/2))
	owner.post(verbs.SendWR{Opcode: verbs.OpWrite, SGEs: []verbs.SGE{mr.SGE(0, mappingSize)}, Remote: peer.mr.Remote()})
	require.ErrorIs(t, owner.nextEvent().Err, syscall.EFAULT)
	assert.NotEqual(t, verbs.StatusSuccess, owner.completion().Status)
}
