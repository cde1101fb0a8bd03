package loopback

import (
	"context"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// grpcStack is unary calls, one at a time on each connection, whose messages are plain bytes.
type grpcStack struct{ transport netStack }

type bytesCodec struct{}

func (bytesCodec) Name() string                  { return "bytes" }
func (bytesCodec) Marshal(v any) ([]byte, error) { return slices.Clone(*v.(*[]byte)), nil }

func (bytesCodec) Unmarshal(data []byte, v any) error {
	*v.(*[]byte) = slices.Clone(data)
	return nil
}

func (s grpcStack) listen(on string) (string, error) {
	listener, err := s.transport.Listen("tcp", on)
	if err != nil {
		return "", err
	}
	server := grpc.NewServer(grpc.ForceServerCodec(bytesCodec{}), grpc.UnknownServiceHandler(func(_ any, call grpc.ServerStream) error {
		var message []byte
		if err := call.RecvMsg(&message); err != nil {
			return err
		}
		return call.SendMsg(&message)
	}))
	go func() { must(server.Serve(listener)) }()
	return listener.Addr().String(), nil
}

func (s grpcStack) dial(address string, callers []*caller) error {
	for _, c := range callers {
		conn, err := grpc.NewClient("passthrough:///"+address,
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodec(bytesCodec{})),
			grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return s.transport.Dial("tcp", address) }))
		if err != nil {
			return err
		}
		go func() {
			var reply []byte
			for next := c.Next(); next != nil; next = c.answer(reply) {
				must(conn.Invoke(context.Background(), "/bench/Echo", &next, &reply))
			}
		}()
	}
	return nil
}
