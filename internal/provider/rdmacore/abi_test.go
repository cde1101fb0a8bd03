//go:build linux

package rdmacore

import (
	"cmp"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	p "github.com/rdmaloop/rdmaloop/internal/provider"
)

const systemHeaders = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"

var (
	//go:embed abi.h
	abiHeader string
	//go:embed datapath.h
	datapathHeader string
)

// compile only checks the source, so CC may be a cross compiler.
func compile(t *testing.T, source string) (string, error) {
	t.Helper()
	cc := strings.Fields(cmp.Or(os.Getenv("CC"), "cc"))
	cmd := exec.CommandContext(t.Context(), cc[0], append(cc[1:], "-fsyntax-only", "-w", "-x", "c", "-")...)
	cmd.Stdin = strings.NewReader(source)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// assertions is C source that compiles only if everything asserted holds.
type assertions struct{ strings.Builder }

func (a *assertions) equal(left, right any) {
	fmt.Fprintf(a, "_Static_assert((%v) == (%v), \"%[1]v\");\n", left, right)
}

func offsetOf(name, member string) string {
	return fmt.Sprintf("offsetof(struct %s, %s)", name, member)
}
func sizeOf(name, member string) string {
	return fmt.Sprintf("sizeof(((struct %s *)0)->%s)", name, member)
}

// ours renames what a header declares, so that it can stand beside the system's.
func ours(header string) string {
	renamed := regexp.MustCompile(`\b(struct (?:ibv|rdma)_\w+|(?:IBV|RDMA)_\w+)`).ReplaceAllString(header, "${1}_ours")
	return strings.ReplaceAll(renamed, `#include "abi.h"`, "")
}

func TestABI(t *testing.T) {
	if out, err := compile(t, systemHeaders+"struct ibv_gid_entry since32;"); err != nil {
		require.NotEqual(t, "1", os.Getenv("RDMALOOP_REQUIRE_HEADERS"), "%v\n%s", err, out)
		t.Skip("needs a C compiler, and libibverbs-dev and librdmacm-dev of rdma-core 32 or later")
	}
	var a assertions
	a.WriteString(systemHeaders + ours(abiHeader) + ours(datapathHeader))
	assertHeader(t, &a)
	assertEnums(&a)
	assertLayout(t, &a, p.SGE{}, "ibv_sge", "addr length lkey")
	assertLayout(t, &a, p.Completion{}, "ibv_wc",
		"wr_id status opcode vendor_err byte_len imm_data qp_num src_qp wc_flags pkey_index slid sl dlid_path_bits")
	assertLayout(t, &a, p.Chaining{}, "rl_chaining", "queue next error taken from_driver")
	assertLayout(t, &a, p.RecvWR{}, "rl_recv", "id first count only chaining")
	assertLayout(t, &a, p.SendWR{}, "rl_send",
		"id first count opcode flags ah immediate remote_key remote_qp remote_addr compare_add swap chaining")
	out, err := compile(t, a.String())
	require.NoError(t, err, out)

	_, err = compile(t, strings.Replace(a.String(), "_other_opcodes[7]", "_other_opcodes[6]", 1))
	require.Error(t, err, "a wrong declaration must not pass")
}

// assertHeader compares each constant, struct and member of abi.h with the system's.
func assertHeader(t *testing.T, a *assertions) {
	t.Helper()
	for _, constant := range regexp.MustCompile(`(?m)^\t(\w+) = `).FindAllStringSubmatch(abiHeader, -1) {
		a.equal(constant[1], constant[1]+"_ours")
	}
	structs := regexp.MustCompile(`(?ms)^struct (\w+) \{\n(.*?)\n\};`).FindAllStringSubmatch(abiHeader, -1)
	require.Len(t, structs, strings.Count(abiHeader, "\nstruct "))
	for _, s := range structs {
		name := s[1]
		body, partial := strings.CutSuffix(s[2], "\n\t// ...")
		if !partial {
			a.equal("sizeof(struct "+name+")", "sizeof(struct "+name+"_ours)")
			a.equal("_Alignof(struct "+name+")", "_Alignof(struct "+name+"_ours)")
		}
		for _, member := range members(t, body) {
			a.equal(offsetOf(name, member), offsetOf(name+"_ours", member))
			a.equal(sizeOf(name, member), sizeOf(name+"_ours", member))
		}
	}
}

// members lists a struct's members, with nested ones as "wr.rdma.rkey".
func members(t *testing.T, body string) []string {
	t.Helper()
	declared := regexp.MustCompile(`\(\*(\w+)\)|(\w+)(?:\[\d+\])?;$`)
	levels := [][]string{nil}
	for line := range strings.SplitSeq(body, "\n") {
		if strings.HasSuffix(line, "{") {
			levels = append(levels, nil)
			continue
		}
		match := declared.FindStringSubmatch(line)
		require.NotNil(t, match, "cannot read %q", line)
		name, top := match[1]+match[2], len(levels)-1
		if strings.Contains(line, "}") {
			for _, inner := range levels[top] {
				levels[top-1] = append(levels[top-1], name+"."+inner)
			}
			levels = levels[:top]
		} else if name[0] != '_' {
			levels[top] = append(levels[top], name)
		}
	}
	return levels[0]
}

func assertLayout(t *testing.T, a *assertions, value any, name, members string) {
	t.Helper()
	layout, names := reflect.TypeOf(value), strings.Fields(members)
	require.Len(t, names, layout.NumField())
	a.equal("sizeof(struct "+name+")", layout.Size())
	for i, member := range names {
		a.equal(offsetOf(name, member), layout.Field(i).Offset)
		a.equal(sizeOf(name, member), layout.Field(i).Type.Size())
	}
}

func enum[T ~uint8 | ~uint16 | ~uint32](a *assertions, prefix string, values map[string]T) {
	for name, value := range values {
		a.equal(prefix+name, uint32(value))
	}
}

func assertEnums(a *assertions) {
	a.equal("RDMA_UDP_QKEY", p.DefaultQKey)
	a.equal("sizeof(struct ibv_grh)", p.GRHSize)
	enum(a, "RDMA_PS_", map[string]p.PortSpace{"IPOIB": p.SpaceIPoIB, "TCP": p.SpaceTCP, "UDP": p.SpaceUDP})
	enum(a, "RDMA_CM_EVENT_", map[string]p.EventType{
		"ADDR_RESOLVED": p.EventAddrResolved, "ADDR_ERROR": p.EventAddrError, "ROUTE_RESOLVED": p.EventRouteResolved,
		"ROUTE_ERROR": p.EventRouteError, "CONNECT_REQUEST": p.EventConnectRequest, "CONNECT_RESPONSE": p.EventConnectResponse,
		"CONNECT_ERROR": p.EventConnectError, "UNREACHABLE": p.EventUnreachable, "REJECTED": p.EventRejected,
		"ESTABLISHED": p.EventEstablished, "DISCONNECTED": p.EventDisconnected, "DEVICE_REMOVAL": p.EventDeviceRemoval,
		"MULTICAST_JOIN": p.EventMulticastJoin, "MULTICAST_ERROR": p.EventMulticastError, "ADDR_CHANGE": p.EventAddrChange,
		"TIMEWAIT_EXIT": p.EventTimewaitExit,
	})
	enum(a, "IBV_TRANSPORT_", map[string]p.Transport{"IB": p.TransportIB, "IWARP": p.TransportIWARP})
	enum(a, "IBV_PORT_", map[string]p.PortState{
		"DOWN": p.PortDown, "INIT": p.PortInit, "ARMED": p.PortArmed, "ACTIVE": p.PortActive, "ACTIVE_DEFER": p.PortActiveDefer,
	})
	enum(a, "IBV_LINK_LAYER_", map[string]p.LinkLayer{"INFINIBAND": p.LinkInfiniBand, "ETHERNET": p.LinkEthernet})
	enum(a, "IBV_GID_TYPE_", map[string]p.GIDType{"IB": p.GIDInfiniBand, "ROCE_V1": p.GIDRoCEv1, "ROCE_V2": p.GIDRoCEv2})
	enum(a, "IBV_EVENT_", map[string]p.AsyncType{
		"CQ_ERR": p.AsyncCQError, "QP_FATAL": p.AsyncQPFatal, "QP_REQ_ERR": p.AsyncQPRequestError,
		"QP_ACCESS_ERR": p.AsyncQPAccessError, "COMM_EST": p.AsyncCommEstablished, "SQ_DRAINED": p.AsyncSQDrained,
		"PATH_MIG": p.AsyncPathMigrated, "PATH_MIG_ERR": p.AsyncPathMigrationError, "DEVICE_FATAL": p.AsyncDeviceFatal,
		"PORT_ACTIVE": p.AsyncPortActive, "PORT_ERR": p.AsyncPortError, "LID_CHANGE": p.AsyncLIDChange,
		"PKEY_CHANGE": p.AsyncPKeyChange, "SM_CHANGE": p.AsyncSMChange, "SRQ_ERR": p.AsyncSRQError,
		"SRQ_LIMIT_REACHED": p.AsyncSRQLimitReached, "QP_LAST_WQE_REACHED": p.AsyncLastWQEReached,
		"CLIENT_REREGISTER": p.AsyncClientReregister, "GID_CHANGE": p.AsyncGIDChange, "WQ_FATAL": p.AsyncWQFatal,
	})
	enum(a, "IBV_ACCESS_", map[string]p.Access{
		"LOCAL_WRITE": p.AccessLocalWrite, "REMOTE_WRITE": p.AccessRemoteWrite,
		"REMOTE_READ": p.AccessRemoteRead, "REMOTE_ATOMIC": p.AccessRemoteAtomic, "RELAXED_ORDERING": p.AccessRelaxedOrdering,
	})
	enum(a, "IBV_QPT_", map[string]p.QPType{"RC": p.RC, "UD": p.UD})
	enum(a, "IBV_QPS_", map[string]p.QPState{
		"RESET": p.StateReset, "INIT": p.StateInit, "RTR": p.StateRTR, "RTS": p.StateRTS,
		"SQD": p.StateSQD, "SQE": p.StateSQE, "ERR": p.StateError,
	})
	enum(a, "IBV_QP_", map[string]p.QPAttrMask{
		"STATE": p.AttrState, "ACCESS_FLAGS": p.AttrAccess, "PKEY_INDEX": p.AttrPKeyIndex, "PORT": p.AttrPort,
		"QKEY": p.AttrQKey, "AV": p.AttrPath, "PATH_MTU": p.AttrPathMTU, "TIMEOUT": p.AttrACKTimeout,
		"RETRY_CNT": p.AttrRetryCount, "RNR_RETRY": p.AttrRNRRetryCount, "RQ_PSN": p.AttrRecvPSN,
		"MAX_QP_RD_ATOMIC": p.AttrInitiatorDepth, "MIN_RNR_TIMER": p.AttrMinRNRTimer, "SQ_PSN": p.AttrSendPSN,
		"MAX_DEST_RD_ATOMIC": p.AttrResponderResources, "DEST_QPN": p.AttrDestQP,
	})
	enum(a, "IBV_WR_", map[string]p.Opcode{
		"RDMA_WRITE": p.OpWrite, "RDMA_WRITE_WITH_IMM": p.OpWriteImmediate, "SEND": p.OpSend, "SEND_WITH_IMM": p.OpSendImmediate,
		"RDMA_READ": p.OpRead, "ATOMIC_CMP_AND_SWP": p.OpCompareSwap, "ATOMIC_FETCH_AND_ADD": p.OpFetchAdd, "SEND_WITH_INV": p.OpSendInvalidate,
	})
	enum(a, "IBV_SEND_", map[string]p.SendFlags{
		"FENCE": p.SendFence, "SIGNALED": p.SendSignaled, "SOLICITED": p.SendSolicited, "INLINE": p.SendInline,
	})
	enum(a, "IBV_WC_", map[string]p.Status{
		"SUCCESS": p.StatusSuccess, "LOC_LEN_ERR": p.StatusLocalLength, "LOC_QP_OP_ERR": p.StatusLocalQPOperation,
		"LOC_EEC_OP_ERR": p.StatusLocalEECOperation, "LOC_PROT_ERR": p.StatusLocalProtection, "WR_FLUSH_ERR": p.StatusFlushed,
		"MW_BIND_ERR": p.StatusMemoryWindowBind, "BAD_RESP_ERR": p.StatusBadResponse, "LOC_ACCESS_ERR": p.StatusLocalAccess,
		"REM_INV_REQ_ERR": p.StatusRemoteInvalidRequest, "REM_ACCESS_ERR": p.StatusRemoteAccess,
		"REM_OP_ERR": p.StatusRemoteOperation, "RETRY_EXC_ERR": p.StatusRetryExceeded, "RNR_RETRY_EXC_ERR": p.StatusRNRRetryExceeded,
		"LOC_RDD_VIOL_ERR": p.StatusLocalRDDViolation, "REM_INV_RD_REQ_ERR": p.StatusRemoteInvalidRDRequest,
		"REM_ABORT_ERR": p.StatusRemoteAbort, "INV_EECN_ERR": p.StatusInvalidEECNumber, "INV_EEC_STATE_ERR": p.StatusInvalidEECState,
		"FATAL_ERR": p.StatusFatal, "RESP_TIMEOUT_ERR": p.StatusResponseTimeout, "GENERAL_ERR": p.StatusGeneral,
	})
	enum(a, "IBV_WC_", map[string]p.CompletionOpcode{
		"SEND": p.CompletedSend, "RDMA_WRITE": p.CompletedWrite, "RDMA_READ": p.CompletedRead, "COMP_SWAP": p.CompletedCompareSwap,
		"FETCH_ADD": p.CompletedFetchAdd, "RECV": p.CompletedRecv, "RECV_RDMA_WITH_IMM": p.CompletedWriteImmediate,
	})
	enum(a, "IBV_WC_", map[string]p.CompletionFlags{"GRH": p.WithGRH, "WITH_IMM": p.WithImmediate})
}
