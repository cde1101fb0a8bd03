package grpc_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// echo implements gRPC's own test service, so nothing needs generating.
type echo struct {
	testpb.UnimplementedTestServiceServer
}

func (echo) UnaryCall(_ context.Context, r *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: r.GetPayload()}, nil
}

func (echo) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		r, err := stream.Recv()
		if err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: r.GetPayload()})
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func serve(t *testing.T) (server *grpc.Server, listening string) {
	ln, err := rdmanet.Listen("tcp", testenv.ListenAddr())
	require.NoError(t, err)
	server = grpc.NewServer()
	testpb.RegisterTestServiceServer(server, echo{})
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(t, server.Serve(ln)) })
	t.Cleanup(func() {
		server.Stop()
		serving.Wait()
	})
	return server, ln.Addr().String()
}

func start(t *testing.T) (*grpc.Server, testpb.TestServiceClient) {
	testenv.CheckLeaks(t)
	server, listening := serve(t)
	conn, err := grpc.NewClient(listening, grpc.WithContextDialer(dialRDMA), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return server, testpb.NewTestServiceClient(conn)
}

func payload(seed byte, size int) *testpb.Payload {
	body := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(body)
	return &testpb.Payload{Body: body}
}

func TestUnaryCallsOfManySizesAtOnce(t *testing.T) {
	_, client := start(t)
	ctx := testenv.Context(t)
	var calls sync.WaitGroup
	for i, size := range []int{0, 1, 100, 8 << 10, 100_000, 3 << 20} {
		calls.Go(func() {
			var far peer.Peer
			sent := payload(byte(i), size)
			reply, err := client.UnaryCall(ctx, &testpb.SimpleRequest{Payload: sent}, grpc.Peer(&far))
			if assert.NoError(t, err) {
				assert.True(t, bytes.Equal(sent.GetBody(), reply.GetPayload().GetBody()), "size %d", size)
				assert.IsType(t, &net.TCPAddr{}, far.Addr, "what gRPC's own code expects of the network tcp")
			}
		})
	}
	calls.Wait()
}

func TestAStreamRunsBothWaysAndOutlastsAGracefulStop(t *testing.T) {
	server, client := start(t)
	stream, err := client.FullDuplexCall(testenv.Context(t))
	require.NoError(t, err)
	count := byte(testenv.Scale(200, 40))
	var background sync.WaitGroup
	background.Go(func() {
		for i := range count {
			assert.NoError(t, stream.Send(&testpb.StreamingOutputCallRequest{Payload: payload(i, 100_000)}))
		}
		assert.NoError(t, stream.CloseSend())
	})
	for i := range count {
		reply, err := stream.Recv()
		require.NoError(t, err)
		require.True(t, bytes.Equal(payload(i, 100_000).GetBody(), reply.GetPayload().GetBody()), "message %d", i)
		if i == 0 {
			background.Go(server.GracefulStop)
		}
	}
	_, err = stream.Recv()
	assert.Equal(t, io.EOF, err)
	background.Wait()
}

func TestAStoppedServerIsUnavailable(t *testing.T) {
	server, client := start(t)
	stream, err := client.FullDuplexCall(testenv.Context(t))
	require.NoError(t, err)
	require.NoError(t, stream.Send(&testpb.StreamingOutputCallRequest{}))
	_, err = stream.Recv()
	require.NoError(t, err)
	server.Stop()
	_, err = stream.Recv()
	assert.Equal(t, codes.Unavailable, status.Code(err), err)
}
