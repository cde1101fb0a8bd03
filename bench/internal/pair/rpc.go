package pair

import (
	"context"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const method rpc.Method = 1

// rpcCalls makes calls with package rpc. The callers share a client.
type rpcCalls struct{ job }

func (r rpcCalls) listen(on string) string {
	l := r.newLoop()
	server := child.Must(rpc.NewServer(rpc.ServerConfig{}))
	// An answer may fail because the client has ended its turn. The client reports any other
	// failure.
	answer := func(_ context.Context, call *rpc.Call) { _ = call.Reply(call.Body) }
	switch r.Stack {
	case calls:
		server.Handle(method, answer)
	case inlineCalls:
		server.HandleInline(method, answer)
	case fetches:
		source := child.Must(qpactor.Register(newBlock(r.Size, serversStamp), qpactor.AllowRead, l)).Buffer(0, r.Size)
		server.Handle(method, func(ctx context.Context, call *rpc.Call) {
			if err := call.WriteOffer(0, source); err != nil {
				_ = call.Fail(err)
				return
			}
			answer(ctx, call)
		})
	}
	return child.Must(server.Listen(l, on)).Addr().String()
}

func (r rpcCalls) dial(address string, callers []*caller) {
	ctx := context.Background()
	l := r.newLoop()
	client := child.Must(rpc.NewClient(l, rpc.ClientConfig{}, address))
	carriers.watch(func() verbs.Carrier {
		// Once bulk data has a connection of its own, that one is the last, and the only busy one.
		all := client.Carriers()
		return all[len(all)-1]
	})
	for _, c := range callers {
		if r.Stack != fetches {
			go c.keepCalling(func(body []byte) []byte { return child.Must(client.Call(ctx, method, body)) })
			continue
		}
		data := newBlock(r.Size, 0)
		offer := child.Must(qpactor.Register(data, qpactor.AllowWrite, l)).Buffer(0, r.Size)
		request := rpc.Request{Method: method, Offer: []qpactor.Buffer{offer}}
		go c.keepFetching(data, func() error {
			_, err := client.Do(ctx, request)
			return err
		})
	}
}
