package cmevents_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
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

// One channel carries a listener, a client, and the id that the client's request brings.
func Example() {
	ctx := context.Background()
	channel := must(cmevents.NewChannel(must(verbs.Open(verbs.Soft))))
	defer channel.Close()
	listener := must(channel.NewID(cmevents.SpaceTCP))
	defer listener.Close()
	check(listener.Bind(must(cmevents.Resolve(ctx, "127.0.0.1:0"))))
	check(listener.Listen(0))

	pd := must(listener.Device().NewPD())
	defer pd.Close()
	cq := must(listener.Device().NewCQ(64, nil))
	defer cq.Close()

	client := must(channel.NewID(cmevents.SpaceTCP))
	defer client.Close()
	check(client.ResolveAddr(netip.AddrPort{}, listener.LocalAddr(), 0))

	for established := 0; established < 2; {
		event := must(channel.Wait(ctx))
		check(event.Err)
		fmt.Println(event.Type)
		id := event.ID
		switch event.Type {
		case cmevents.EventAddrResolved:
			check(id.ResolveRoute(0))
		case cmevents.EventRouteResolved:
			defer must(id.NewQP(pd, verbs.QPConfig{SendCQ: cq})).Close()
			check(id.Connect(cmevents.ConnParam{PrivateData: []byte("hello")}))
		case cmevents.EventConnectRequest:
			fmt.Printf("%q\n", event.PrivateData[:5])
			defer id.Close()
			defer must(id.NewQP(pd, verbs.QPConfig{SendCQ: cq})).Close()
			check(id.Accept(cmevents.ConnParam{}))
		case cmevents.EventEstablished:
			established++
		}
	}
	// Output:
	// address resolved
	// route resolved
	// connect request
	// "hello"
	// established
	// established
}

func ExampleResolve() {
	fmt.Println(cmevents.Resolve(context.Background(), ":7471"))
	// Output: 0.0.0.0:7471 <nil>
}
