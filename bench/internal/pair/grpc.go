package pair

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
)

// grpcStack makes unary gRPC calls. The callers share a connection.
type grpcStack struct{ transport netStack }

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

func (s grpcStack) listen(on string) string {
	server := grpc.NewServer(grpc.ForceServerCodecV2(bytesCodec{}))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "Bench", Methods: []grpc.MethodDesc{{
		MethodName: "Echo",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			body := new([]byte)
			err := decode(body)
			return body, err
		},
	}}}, nil)
	listener := child.Must(s.transport.Listen("tcp", on))
	go func() { child.Check(server.Serve(listener)) }()
	return listener.Addr().String()
}

func (s grpcStack) dial(address string, callers []*caller) {
	dial := func(context.Context, string) (net.Conn, error) { return s.transport.connect(address), nil }
	conn := child.Must(grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(bytesCodec{})),
		grpc.WithContextDialer(dial),
	))
	for _, c := range callers {
		go c.keepCalling(func(body []byte) (reply []byte) {
			child.Check(conn.Invoke(context.Background(), "/Bench/Echo", &body, &reply))
			return reply
		})
	}
}
