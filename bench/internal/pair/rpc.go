package pair

import (
	"context"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const method rpc.Method = 1

// rpcCalls makes calls with package rpc. The callers share a client.
type rpcCalls struct{ job }

func (r rpcCalls) listen(on string) string {
	server := child.Must(rpc.NewServer(rpc.ServerConfig{}))
	// An answer may fail because the client has ended its turn. The client reports any other
	// failure.
	answer := func(_ context.Context, call *rpc.Call) { _ = call.Reply(call.Body) }
	if r.Stack == inlineCalls {
		server.HandleInline(method, answer)
	} else {
		server.Handle(method, answer)
	}
	return child.Must(server.Listen(r.newLoop(), on)).Addr().String()
}

func (r rpcCalls) dial(address string, callers []*caller) {
	ctx := context.Background()
	client := r.newClient(r.newLoop(), address)
	for _, c := range callers {
		go c.keepCalling(func(body []byte) []byte { return child.Must(client.Call(ctx, method, body)) })
	}
}

func (j job) newClient(l *loop.Loop, address string) *rpc.Client {
	client := child.Must(rpc.NewClient(l, rpc.ClientConfig{Rails: j.Rails, ShareRegionKeys: j.TrustsKeys}, address))
	child.Check(child.Await("the server", func() bool { return len(client.Peers()) > 0 }))
	carriers.watch(func() verbs.Carrier {
		// Once bulk data has a connection of its own, that one is the last, and the only busy one.
		all := client.Carriers()
		return all[len(all)-1]
	})
	return client
}

// largeFetch is the size of the fetch that others must get past.
const largeFetch = 256 * mib

// rpcFetches has the server write into memory that the callers offer.
type rpcFetches struct{ job }

func (r rpcFetches) listen(on string) string {
	l := r.newLoop()
	sources := map[int]qpactor.Buffer{r.Size: registered(l, newBlock(r.Size, serversStamp))}
	if r.Stack != fetches {
		sources[largeFetch] = registered(l, newBlock(largeFetch, serversStamp))
	}
	server := child.Must(rpc.NewServer(rpc.ServerConfig{}))
	server.Handle(method, func(_ context.Context, call *rpc.Call) {
		if err := call.WriteOffer(0, sources[call.Offered()]); err != nil {
			_ = call.Fail(err)
			return
		}
		_ = call.Reply(nil)
	})
	if r.Rails == 0 {
		return child.Must(server.Listen(l, on)).Addr().String()
	}
	// The rails need the server's other addresses too.
	port := child.Must(server.Listen(l, ":0")).Addr().Port()
	return netip.AddrPortFrom(netip.MustParseAddr(r.Host), port).String()
}

func registered(l *loop.Loop, data []byte) qpactor.Buffer {
	return child.Must(qpactor.Register(data, qpactor.AllowWrite, l)).Buffer(0, len(data))
}

func (r rpcFetches) dial(address string, callers []*caller) {
	l := r.newLoop()
	client := r.newClient(l, address)
	if r.Rails > 1 {
		child.Check(child.Await("the rails", func() bool { return client.Stats().Rails == r.Rails }))
	}
	switch r.Stack {
	case fetchesBesideLarge:
		keepFetchingLarge(l, client)
	case fetchesBesideLargeApart:
		keepFetchingLarge(l, r.newClient(l, address))
	}
	for _, c := range callers {
		data := newBlock(r.Size, 0)
		go c.keepFetching(data, fetcher(l, client, data))
	}
}

func fetcher(l *loop.Loop, client *rpc.Client, data []byte) (fetch func() error) {
	request := rpc.Request{Method: method, Offer: []qpactor.Buffer{registered(l, data)}}
	return func() error {
		_, err := client.Do(context.Background(), request)
		return err
	}
}

// keepFetchingLarge starts a caller that is not measured. It returns after the first fetch.
func keepFetchingLarge(l *loop.Loop, client *rpc.Client) {
	data := newBlock(largeFetch, 0)
	fetch := fetcher(l, client, data)
	child.Check(fetch())
	unmeasured := &caller{phase: new(phase)}
	go unmeasured.keepFetching(data, fetch)
}
