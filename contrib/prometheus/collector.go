// Package rdmaprom offers rdmaloop's stats as Prometheus metrics. It reads them
// only when scraped, so it adds nothing to the path of a message.
package rdmaprom

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const defaultMaxWatched = 100

var (
	// ErrTooMany means that [Config.MaxWatched] has been reached.
	ErrTooMany = errors.New("too many are watched; remove some, or raise Config.MaxWatched")
	// ErrNameTaken means that another of the same kind has that name.
	ErrNameTaken = errors.New("the name is taken; remove its holder, or choose another")
)

// Config describes a collector. The zero value works.
type Config struct {
	// MaxWatched is the most loops, connections, endpoints, rpc servers and rpc clients
	// that are watched at once, and so bounds the series: 100 of each by default.
	MaxWatched int
}

// Conn is a [*qpactor.Conn], or a connection of package rdmanet.
type Conn interface{ Stats() qpactor.ConnStats }

// Collector is a [prometheus.Collector] for what has been added to it. Any goroutine may call any method.
type Collector struct {
	loops     family[loop.Stats]
	conns     family[qpactor.ConnStats]
	endpoints family[qpactor.EndpointStats]
	servers   family[rpc.ServerStats]
	clients   family[rpc.ClientStats]
}

// NewCollector returns an empty collector. It may be registered before anything is added.
func NewCollector(config Config) *Collector {
	limit := config.MaxWatched
	if limit == 0 {
		limit = defaultMaxWatched
	}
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

// AddConn exports conn's stats with the label conn=name, until remove is called,
// as from OnClose. Prometheus keeps every name that it has seen, so name the
// peer's role ("replica-2") and not its port. After an error remove does nothing.
func (c *Collector) AddConn(name string, conn Conn) (remove func(), err error) {
	return c.conns.add(name, conn.Stats)
}

// AddEndpoint is [Collector.AddConn] for a datagram endpoint, with the label ud_endpoint=name.
func (c *Collector) AddEndpoint(name string, endpoint Endpoint) (remove func(), err error) {
	return c.endpoints.add(name, endpoint.Stats)
}

// Endpoint is a [*qpactor.Endpoint], or anything else that has its stats.
type Endpoint interface{ Stats() qpactor.EndpointStats }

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

// family is the watched objects whose stats are an S.
type family[S any] struct {
	kind  string
	limit int
	// samples lists the same series, in the same order, for any stats.
	samples func(S) []sample
	descs   []*prometheus.Desc

	mu      sync.Mutex
	watched map[string]func() S
}

func (f *family[S]) init(kind, label string, limit int, samples func(S) []sample) {
	f.kind, f.limit, f.samples, f.watched = kind, limit, samples, map[string]func() S{}
	var zero S
	for _, s := range samples(zero) {
		f.descs = append(f.descs, prometheus.NewDesc("rdmaloop_"+kind+"_"+s.name, s.help, []string{label}, s.labels))
	}
}

func (f *family[S]) add(name string, stats func() S) (remove func(), err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case !utf8.ValidString(name):
		err = errors.New("a label must be valid UTF-8")
	case f.watched[name] != nil:
		err = ErrNameTaken
	case len(f.watched) >= f.limit:
		err = ErrTooMany
	}
	if err != nil {
		return func() {}, fmt.Errorf("watch %s %q: %w", f.kind, name, err)
	}
	f.watched[name] = stats
	return sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watched, name)
	}), nil
}

func (f *family[S]) describe(to chan<- *prometheus.Desc) {
	for _, desc := range f.descs {
		to <- desc
	}
}

// collect works on a copy, so that a slow scrape never holds up a callback that adds or removes.
func (f *family[S]) collect(to chan<- prometheus.Metric) {
	f.mu.Lock()
	watched := maps.Clone(f.watched)
	f.mu.Unlock()
	for name, stats := range watched {
		for i, s := range f.samples(stats()) {
			to <- prometheus.MustNewConstMetric(f.descs[i], s.kind, s.value, name)
		}
	}
}
