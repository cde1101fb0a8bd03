// Package grpc shows and tests gRPC over package rdmanet. There is nothing here to import. A gRPC
// server takes rdmanet's listener and a gRPC client takes its dial function, as the example shows.
package grpc
