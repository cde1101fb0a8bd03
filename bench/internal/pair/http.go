package pair

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
)

// httpStack makes POST requests with net/http. Each caller keeps one connection alive.
type httpStack struct{ transport netStack }

func (s httpStack) listen(on string) string {
	listener := child.Must(s.transport.Listen("tcp", on))
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body [echo.MessageSize]byte
		// The client reports failures.
		n, _ := io.ReadFull(r.Body, body[:])
		w.Header().Set("Content-Type", contentType)
		_, _ = w.Write(body[:n])
	})
	go func() { child.Check(http.Serve(listener, handler)) }()
	return listener.Addr().String()
}

const contentType = "application/octet-stream"

func (s httpStack) dial(address string, callers []*caller) {
	url := "http://" + address
	dial := func(context.Context, string, string) (net.Conn, error) { return s.transport.connect(address), nil }
	for _, c := range callers {
		client := &http.Client{Transport: &http.Transport{DialContext: dial, MaxConnsPerHost: 1}}
		var reply bytes.Buffer
		go c.keepCalling(func(body []byte) []byte {
			response, err := client.Post(url, contentType, bytes.NewReader(body))
			child.Check(err)
			reply.Reset()
			child.Must(reply.ReadFrom(response.Body))
			child.Check(response.Body.Close())
			return reply.Bytes()
		})
	}
}
