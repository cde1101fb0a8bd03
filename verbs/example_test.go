package verbs_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/verbs"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// A UD QP sends a datagram to itself. Package cmevents shows an RC connection.
func Example() {
	device := must(must(verbs.Open(verbs.Soft)).Devices())[0]
	pd := must(device.NewPD())
	defer pd.Close()
	channel := must(device.NewCompChannel())
	defer channel.Close()
	cq := must(device.NewCQ(32, channel))
	defer cq.Close()
	mr := must(pd.NewMR(4096, verbs.AccessLocalWrite))
	defer mr.Close()
	port := must(device.Port(1))
	ah := must(pd.NewAH(must(port.PathTo(netip.MustParseAddr("127.0.0.1")))))
	defer ah.Close()
	qp := must(pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cq, Limits: verbs.QPLimits{Inline: 64}}))
	defer qp.Close()

	const qkey = 0x1111
	check(qp.Modify(verbs.QPAttr{State: verbs.StateInit, Port: 1, QKey: qkey},
		verbs.AttrState|verbs.AttrPKeyIndex|verbs.AttrPort|verbs.AttrQKey))
	check(qp.Modify(verbs.QPAttr{State: verbs.StateRTR}, verbs.AttrState))
	check(qp.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState|verbs.AttrSendPSN))

	must(qp.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{mr.SGE(0, mr.Len())}}))
	must(qp.PostSend(verbs.SendWR{Inline: []byte("hello"), To: verbs.Destination{AH: ah, QPNumber: qp.Number(), QKey: qkey}}))

	var done [1]verbs.Completion
	must(cq.Wait(context.Background(), done[:]))
	check(done[0].Err())
	header := must(verbs.ParseUDHeader(mr.Bytes()))
	fmt.Printf("%q from %s\n", mr.Bytes()[verbs.UDHeaderSize:done[0].Length], header.Source.Addr())
	// Output: "hello" from 127.0.0.1
}

func ExampleCompletion_Err() {
	completion := verbs.Completion{QPNumber: 17, Status: verbs.StatusRNRRetryExceeded}
	fmt.Println(completion.Err())
	// Output: work request on QP 17 failed: receiver-not-ready retries exceeded: the peer had no receive posted; post receives earlier, or raise the RNR retry count
}
