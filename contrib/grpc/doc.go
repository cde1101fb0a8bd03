// Package grpc shows and tests gRPC over package rdmanet. There is nothing to
// import: a server takes rdmanet's listener, and a client its dial function, as
// in the example.
package grpc
