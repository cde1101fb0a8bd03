package calls

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
)

// bytesCodec spares gRPC the cost of protobuf, since rpc has no codec either.
type bytesCodec struct{}

func (bytesCodec) Name() string { return "bytes" }

func (bytesCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(*v.(*[]byte))}, nil
}

func (bytesCodec) Unmarshal(data mem.BufferSlice, v any) error {
	*v.(*[]byte) = data.Materialize()
	return nil
}

func listenGRPC(address string) string {
	server := grpc.NewServer(grpc.ForceServerCodecV2(bytesCodec{}))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "Bench", Methods: []grpc.MethodDesc{{
		MethodName: "Echo",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			body := new([]byte)
			return body, decode(body)
		},
	}}}, nil)
	ln := must(net.Listen("tcp", address))
	go func() { check(server.Serve(ln)) }()
	return ln.Addr().String()
}

func dialGRPC(address string) func() step {
	conn := must(grpc.NewClient("passthrough:///"+address, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(bytesCodec{}))))
	return func() step {
		return echoing(64, func(body []byte) (reply []byte) {
			check(conn.Invoke(context.Background(), "/Bench/Echo", &body, &reply))
			return reply
		})
	}
}
