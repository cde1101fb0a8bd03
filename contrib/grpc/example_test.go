package grpc_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func dialRDMA(ctx context.Context, address string) (net.Conn, error) {
	return rdmanet.DialContext(ctx, "tcp", address)
}

// A unary call and a stream, on the health service that comes with gRPC.
func Example() {
	ln, err := rdmanet.Listen("tcp", ":0") // in place of net.Listen
	if err != nil {
		log.Fatal(err)
	}
	server, service := grpc.NewServer(), health.NewServer()
	healthpb.RegisterHealthServer(server, service)
	go func() { _ = server.Serve(ln) }()
	defer server.Stop()

	conn, err := grpc.NewClient(ln.Addr().String(),
		grpc.WithContextDialer(dialRDMA), // the client's one change
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	client, ctx := healthpb.NewHealthClient(conn), context.Background()

	reply, err := client.Check(ctx, &healthpb.HealthCheckRequest{})
	fmt.Println("check:", reply.GetStatus(), err)

	stream, err := client.Watch(ctx, &healthpb.HealthCheckRequest{})
	if err != nil {
		log.Fatal(err)
	}
	for range 2 {
		reply, err = stream.Recv()
		fmt.Println("watch:", reply.GetStatus(), err)
		service.Shutdown()
	}
	// Output:
	// check: SERVING <nil>
	// watch: SERVING <nil>
	// watch: NOT_SERVING <nil>
}
