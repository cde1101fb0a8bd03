module github.com/rdmaloop/rdmaloop/bench

go 1.26.0

require github.com/rdmaloop/rdmaloop v0.0.0

require (
	github.com/panjf2000/ants/v2 v2.12.1 // indirect
	go.uber.org/multierr v1.11.0 // indirect
	go.uber.org/zap v1.28.0 // indirect
	golang.org/x/sync v0.11.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
)

replace github.com/rdmaloop/rdmaloop => ../
