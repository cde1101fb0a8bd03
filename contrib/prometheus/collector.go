// Package rdmaprom exports rdmaloop's stats as Prometheus metrics. It reads the stats only when it
// is scraped, so it adds nothing to the path of a message.
package rdmaprom

import (
	"cmp"
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const defaultMaxWatched = 100

var (
	// ErrTooMany means that [Config.MaxWatched] has been reached.
	ErrTooMany = errors.New("too many are watched; remove some, or raise Config.MaxWatched")
	// ErrNameTaken means that the collector already watches something of the same kind by that
	// name.
	ErrNameTaken = errors.New("the name is taken; remove its holder, or choose another")
)

// Config describes a collector. The zero value works.
type Config struct {
	// MaxWatched is the most loops that the collector watches at once, and likewise the most
	// connections, endpoints, rpc servers and rpc clients: 100 of each by default. It bounds the
	// number of series.
	MaxWatched int
}

// Conn is anything that has a connection's stats, such as a [*qpactor.Conn] or a *rdmanet.Conn.
type Conn interface{ Stats() qpactor.ConnStats }

// Endpoint is anything that has an endpoint's stats, such as a [*qpactor.Endpoint].
type Endpoint interface{ Stats() qpactor.EndpointStats }

// Collector is a [prometheus.Collector] for the loops, connections, endpoints, rpc servers and rpc
// clients that have been added to it. Any goroutine may call any method.
type Collector struct {
	loops     watchlist[loop.Stats]
	conns     watchlist[qpactor.ConnStats]
	endpoints watchlist[qpactor.EndpointStats]
	servers   watchlist[rpc.ServerStats]
	clients   watchlist[rpc.ClientStats]
}

// NewCollector returns an empty collector. It may be registered before anything is added.
func NewCollector(config Config) *Collector {
	limit := cmp.Or(config.MaxWatched, defaultMaxWatched)
	c := new(Collector)
	c.loops.init("loop", "loop", limit, loopMetrics)
	c.conns.init("conn", "conn", limit, connMetrics)
	// The Prometheus Operator gives its targets a label "endpoint", which would displace ours.
	c.endpoints.init("endpoint", "ud_endpoint", limit, endpointMetrics)
	c.servers.init("rpc_server", "rpc_server", limit, serverMetrics)
	c.clients.init("rpc_client", "rpc_client", limit, clientMetrics)
	return c
}

// AddLoop exports l's stats with the label loop=name, until remove is called.
// For a [loop.Group], add each of its Loops.
func (c *Collector) AddLoop(name string, l *loop.Loop) (remove func(), err error) {
	return c.loops.add(name, l.Stats)
}

// AddConn exports conn's stats with the label conn=name, until remove is called. OnClose is a good
// place for that. Prometheus keeps every name that it has seen, so name the peer's role
// ("replica-2") and not its port. After an error, remove does nothing.
func (c *Collector) AddConn(name string, conn Conn) (remove func(), err error) {
	return c.conns.add(name, conn.Stats)
}

// AddEndpoint exports a datagram endpoint's stats with the label ud_endpoint=name, until remove is
// called. After an error, remove does nothing.
func (c *Collector) AddEndpoint(name string, endpoint Endpoint) (remove func(), err error) {
	return c.endpoints.add(name, endpoint.Stats)
}

// Describe implements [prometheus.Collector].
func (c *Collector) Describe(to chan<- *prometheus.Desc) {
	c.loops.describe(to)
	c.conns.describe(to)
	c.endpoints.describe(to)
	c.servers.describe(to)
	c.clients.describe(to)
}

// Collect implements [prometheus.Collector].
func (c *Collector) Collect(to chan<- prometheus.Metric) {
	c.loops.collect(to)
	c.conns.collect(to)
	c.endpoints.collect(to)
	c.servers.collect(to)
	c.clients.collect(to)
}
