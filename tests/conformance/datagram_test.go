package conformance

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const datagramRoom = verbs.UDHeaderSize + 4096

// boundUD is a datagram id with its QP, on the host's address.
func boundUD(t *testing.T, host netip.Addr) *end {
	testenv.Require(t, verbs.CapUD)
	e := newEnd(t)
	e.id = e.newID(cmevents.SpaceUDP)
	require.NoError(t, e.id.Bind(anyPort(host)))
	e.newQP()
	return e
}

func (e *end) destination(info cmevents.UDInfo) verbs.Destination {
	return verbs.Destination{AH: own(e.pd.NewAH(info.Path)).in(e.t), QPNumber: info.QPNumber, QKey: info.QKey}
}

func (e *end) addressOf(peer *end) verbs.Destination {
	path, err := e.port().PathTo(peer.id.LocalAddr().Addr())
	require.NoError(e.t, err)
	return e.destination(cmevents.UDInfo{Path: path, QPNumber: peer.qp.Number(), QKey: cmevents.DefaultQKey})
}

func (e *end) awaitDatagram() { e.postRecv(1, e.span(0, datagramRoom)) }

func (e *end) sendDatagram(to verbs.Destination, text string) {
	e.t.Helper()
	e.post(verbs.SendWR{ID: 2, To: to, Inline: []byte(text)})
	e.succeeds(2, verbs.CompletedSend)
}

func (e *end) gotDatagram(text string) (verbs.Completion, verbs.UDHeader) {
	e.t.Helper()
	c := e.succeeds(1, verbs.CompletedRecv)
	require.True(e.t, c.Flags.Has(verbs.WithGRH))
	require.Equal(e.t, text, string(e.mr.Bytes()[verbs.UDHeaderSize:c.Length]))
	header, err := verbs.ParseUDHeader(e.mr.Bytes())
	require.NoError(e.t, err)
	return c, header
}

func (e *end) replyTo(c verbs.Completion, text string) {
	e.t.Helper()
	path, err := e.port().ReplyPath(c, e.mr.Bytes())
	require.NoError(e.t, err)
	e.sendDatagram(e.destination(cmevents.UDInfo{Path: path, QPNumber: c.SourceQP, QKey: cmevents.DefaultQKey}), text)
}

func TestLookUpSendAndReply(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	for _, host := range []netip.Addr{testenv.Host(), testenv.Host6()} {
		t.Run(host.String(), func(t *testing.T) {
			if host.Is6() {
				testenv.RequireIPv6(t)
			}
			client, server := newEnd(t), newEnd(t)
			client.id = client.newID(cmevents.SpaceUDP)
			client.dial(server.listen(cmevents.SpaceUDP, host).LocalAddr())
			server.takeRequest()
			found := server.accept(client).UD
			assert.Equal(t, server.qp.Number(), found.QPNumber)
			assert.Equal(t, cmevents.DefaultQKey, found.QKey)
			assert.Equal(t, verbs.UD, client.qp.Type())

			server.awaitDatagram()
			client.sendDatagram(client.destination(found), "question")
			c, header := server.gotDatagram("question")
			assert.Equal(t, client.qp.Number(), c.SourceQP)
			assert.Equal(t, [2]netip.Addr{host, host}, [2]netip.Addr{header.Source.Addr(), header.Destination.Addr()})
			client.awaitDatagram()
			server.replyTo(c, "answer")
			client.gotDatagram("answer")
		})
	}
}

func TestOneQPAnswersLookupsForMany(t *testing.T) {
	server := boundUD(t, testenv.Host())
	addr := server.listen(cmevents.SpaceUDP, testenv.Host()).LocalAddr()
	for range 3 {
		client := newEnd(t)
		client.id = client.newID(cmevents.SpaceUDP)
		client.dial(addr)
		request := server.expect(cmevents.EventConnectRequest).ID
		require.NoError(t, errors.Join(request.Accept(cmevents.ConnParam{QP: server.qp}), request.Close()))
		server.awaitDatagram()
		client.sendDatagram(client.destination(client.expect(cmevents.EventEstablished).UD), "shared")
		server.gotDatagram("shared")
	}
}

func TestALookupThatNobodyListensTo(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	client := newEnd(t)
	gone := client.listen(cmevents.SpaceUDP, testenv.Host())
	client.id = client.newID(cmevents.SpaceUDP)
	client.resolve(gone.LocalAddr())
	require.NoError(t, gone.Close())
	requireOnly(t, client.connectResult(), cmevents.ErrNoListener)
}

func TestDatagramSizesAndImmediates(t *testing.T) {
	a, b := boundUD(t, testenv.Host()), boundUD(t, testenv.Host())
	to, mtu := a.addressOf(b), a.port().ActiveMTU
	copy(a.mr.Bytes(), pattern(mtu, 1))
	for _, size := range []int{0, 1, mtu} {
		b.awaitDatagram()
		a.post(verbs.SendWR{Opcode: verbs.OpSendImmediate, Immediate: 0x01020304, To: to, SGEs: a.span(0, size)})
		c, _ := b.gotDatagram(string(pattern(size, 1)))
		assert.True(t, c.Flags.Has(verbs.WithImmediate))
		assert.EqualValues(t, 0x01020304, c.Immediate)
	}
	requireLimit(t, errOf(a.qp.PostSend(verbs.SendWR{To: to, SGEs: a.span(0, mtu+1)})), "length", mtu)
}

func TestInvalidDatagrams(t *testing.T) {
	a, b := boundUD(t, testenv.Host()), boundUD(t, testenv.Host())
	to := a.addressOf(b)
	assert.ErrorContains(t, errOf(a.qp.PostSend(verbs.SendWR{})), "needs SendWR.To.AH")
	assert.ErrorContains(t, errOf(a.qp.PostSend(verbs.SendWR{To: b.addressOf(a)})), "another PD")
	assert.ErrorContains(t, errOf(a.qp.PostSend(verbs.SendWR{To: to, Opcode: verbs.OpWrite})), "only SEND")

	b.awaitDatagram()
	stranger := to
	stranger.QKey++
	a.sendDatagram(stranger, "wrong qkey")
	a.sendDatagram(to, "right qkey")
	b.gotDatagram("right qkey")

	require.NoError(t, to.AH.Close())
	assert.ErrorIs(t, errOf(a.qp.PostSend(verbs.SendWR{To: to})), net.ErrClosed)
}

func TestAUDQPByHand(t *testing.T) {
	b, a := boundUD(t, testenv.Host()), newEnd(t)
	a.config.Type = verbs.UD
	a.qp = own(a.pd.NewQP(a.config)).in(t)
	attr := verbs.QPAttr{Port: 1, QKey: cmevents.DefaultQKey}
	for _, mask := range []verbs.QPAttrMask{verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrQKey, 0, verbs.AttrSendPSN} {
		attr.State++
		require.NoError(t, a.qp.Modify(attr, verbs.AttrState|mask))
	}
	b.awaitDatagram()
	a.awaitDatagram()
	a.sendDatagram(a.addressOf(b), "no CM")
	c, _ := b.gotDatagram("no CM")
	b.replyTo(c, "none needed")
	a.gotDatagram("none needed")
}

func TestADeviceWithoutDatagramsSaysSo(t *testing.T) {
	e := newEnd(t)
	if e.device.Info().Capabilities.Has(verbs.CapUD) {
		t.Skip("the device has datagrams")
	}
	id, idErr := e.events.NewID(cmevents.SpaceUDP)
	if idErr == nil {
		idErr = errors.Join(id.Bind(anyPort(testenv.Host())), id.Close())
	}
	for _, err := range []error{idErr, errOf(e.pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: e.cq})), errOf(e.pd.NewAH(verbs.AHAttr{Port: 1}))} {
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "datagrams")
	}
}

// newGroup is random, because test processes that run at once share the host's groups.
func newGroup(t *testing.T) netip.Addr {
	testenv.Require(t, verbs.CapMulticast)
	return netip.AddrFrom4([4]byte{239, byte(rand.N(128)), byte(rand.N(256)), byte(rand.N(256))})
}

func (e *end) join(group netip.Addr, config cmevents.JoinConfig) cmevents.UDInfo {
	e.t.Helper()
	require.NoError(e.t, e.id.Join(group, config))
	event := e.expect(cmevents.EventMulticastJoin)
	require.Equal(e.t, group, event.Group)
	require.Equal(e.t, group, event.UD.Path.DestGID.Addr())
	require.Equal(e.t, verbs.MulticastQP, event.UD.QPNumber)
	require.Empty(e.t, event.PrivateData)
	return event.UD
}

func TestMulticastReachesEveryFullMember(t *testing.T) {
	group := newGroup(t)
	sender, stays, leaves := boundUD(t, testenv.Host()), boundUD(t, testenv.Host()), boundUD(t, testenv.Host())
	to := sender.destination(sender.join(group, cmevents.JoinConfig{SendOnly: true}))
	sender.awaitDatagram()
	for _, member := range []*end{stays, leaves} {
		member.join(group, cmevents.JoinConfig{})
		t.Cleanup(func() { _ = member.id.Leave(group) })
		member.awaitDatagram()
	}
	sender.sendDatagram(to, "to all")
	leaves.gotDatagram("to all")
	c, header := stays.gotDatagram("to all")
	assert.Equal(t, group, header.Destination.Addr())
	stays.replyTo(c, "to you alone")
	sender.gotDatagram("to you alone")

	assert.ErrorIs(t, leaves.qp.Close(), syscall.EBUSY)
	require.NoError(t, leaves.id.Leave(group))
	assert.ErrorContains(t, leaves.id.Leave(group), "has not joined")
	stays.awaitDatagram()
	leaves.awaitDatagram()
	sender.sendDatagram(to, "to the rest")
	stays.gotDatagram("to the rest")
	sender.sendDatagram(sender.addressOf(leaves), "direct")
	leaves.gotDatagram("direct")
	require.NoError(t, sender.id.Leave(group))
}

func TestAttachingAnotherQPToAJoinedGroup(t *testing.T) {
	group := newGroup(t)
	other, joiner := boundUD(t, testenv.Host()), newEnd(t)
	joiner.id = joiner.newID(cmevents.SpaceUDP)
	require.NoError(t, joiner.id.Bind(anyPort(testenv.Host())))
	info := joiner.join(group, cmevents.JoinConfig{})
	require.NoError(t, other.qp.AttachMulticast(info.Path.DestGID, info.Path.DestLID))
	other.awaitDatagram()
	other.post(verbs.SendWR{To: other.destination(info), Inline: []byte("own")})
	opcodes := []verbs.CompletionOpcode{other.completion().Opcode, other.completion().Opcode}
	assert.ElementsMatch(t, []verbs.CompletionOpcode{verbs.CompletedSend, verbs.CompletedRecv}, opcodes)
	assert.Equal(t, "own", string(other.bytes(verbs.UDHeaderSize, 3)))
	require.NoError(t, other.qp.DetachMulticast(info.Path.DestGID, info.Path.DestLID))
}

func TestInvalidAndAbandonedJoins(t *testing.T) {
	group, e := newGroup(t), boundUD(t, testenv.Host())
	assert.ErrorContains(t, e.id.Join(testenv.Host(), cmevents.JoinConfig{}), "not a multicast address")
	assert.ErrorContains(t, e.newID(cmevents.SpaceTCP).Join(group, cmevents.JoinConfig{}), "use SpaceUDP")
	assert.ErrorContains(t, e.newID(cmevents.SpaceUDP).Join(group, cmevents.JoinConfig{}), "after Bind")
	assert.ErrorContains(t, e.qp.AttachMulticast(testenv.Host().As16(), 0), "not a multicast address")

	require.NoError(t, e.id.Join(group, cmevents.JoinConfig{}))
	require.NoError(t, e.id.Leave(group))
	event, ok, err := e.events.Next()
	require.NoError(t, err)
	assert.False(t, ok, "%s", event)
}

func TestADatagramInvalidatesNoKey(t *testing.T) {
	testenv.Require(t, verbs.CapUD|verbs.CapSendInvalidate)
	a, b := boundUD(t, testenv.Host()), boundUD(t, testenv.Host())
	_, err := a.qp.PostSend(verbs.SendWR{Opcode: verbs.OpSendInvalidate, To: a.addressOf(b)})
	require.ErrorContains(t, err, "a UD QP can only SEND")
}
