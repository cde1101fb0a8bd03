package rdmaprom_test

import (
	"fmt"
	"log"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	rdmaprom "github.com/rdmaloop/rdmaloop/contrib/prometheus"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

var (
	_ rdmaprom.Conn     = (*rdmanet.Conn)(nil)
	_ rdmaprom.Endpoint = (*qpactor.Endpoint)(nil)
)

func TestMain(m *testing.M) { testenv.Main(m) }

// scrape returns the text that Prometheus would get, from a registry that checks every metric.
func scrape(t *testing.T, c prometheus.Collector) string {
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(c))
	families, err := registry.Gather()
	require.NoError(t, err)
	var text strings.Builder
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&text, family)
		require.NoError(t, err)
	}
	return text.String()
}

func TestMetricsShowTrafficAStallAndItsEnd(t *testing.T) {
	group, err := loop.NewGroup(2, loop.Config{})
	require.NoError(t, err)
	defer group.Close()
	collector, server, client := rdmaprom.NewCollector(rdmaprom.Config{}), group.Loops()[0], group.Loops()[1]
	for name, l := range map[string]*loop.Loop{"server": server, "client": client} {
		_, err := collector.AddLoop(name, l)
		require.NoError(t, err)
	}
	ln, err := qpactor.Listen(server, testenv.ListenAddr(), qpactor.Config{RecvDepth: 8}, qpactor.Handler{OnOpen: (*qpactor.Conn).Pause})
	require.NoError(t, err)
	c, err := qpactor.Dial(testenv.Context(t), client, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{})
	require.NoError(t, err)
	remove, err := collector.AddConn("replica", c)
	require.NoError(t, err)
	for range 20 {
		require.NoError(t, c.Send(make([]byte, 100)))
	}
	expect := func(lines ...string) {
		t.Helper()
		require.EventuallyWithT(t, func(check *assert.CollectT) {
			text := scrape(t, collector)
			for _, line := range lines {
				assert.Contains(check, text, "\nrdmaloop_"+line+"\n")
			}
		}, testenv.Timeout(), 5*time.Millisecond)
	}
	expect(`loop_connections{loop="server"} 1`, `loop_received_bytes_total{loop="server"} 800`, `loop_sent_messages_total{loop="client"} 8`,
		`conn_queued_messages{conn="replica"} 12`, `conn_send_credits{conn="replica"} 0`,
		`conn_waiting{cause="credits",conn="replica",direction="send"} 1`, `conn_waiting{cause="device",conn="replica",direction="send"} 0`)

	c.Abort(nil)
	remove()
	expect(`loop_connections_closed_total{cause="aborted",loop="client"} 1`, `loop_connections{loop="client"} 0`)
	assert.NotContains(t, scrape(t, collector), "replica")
}

type fixed[S any] struct{ stats S }

func (f fixed[S]) Stats() S { return f.stats }

// numbered gives each number in an S a value of its own, and returns those by field. Enums and flags are no figures.
func numbered[S any]() (source fixed[S], values map[string]int) {
	values = map[string]int{}
	for field, v := range reflect.ValueOf(&source.stats).Elem().Fields() {
		n := 1000 + len(values)
		if field.Type.Kind() != reflect.Uint8 && field.Type.Kind() != reflect.Bool {
			v.Set(reflect.ValueOf(n).Convert(field.Type))
			values[field.Name] = n
		}
	}
	return source, values
}

func TestEveryFigureIsExportedOnceUnderAConventionalName(t *testing.T) {
	check := func(c *rdmaprom.Collector, values map[string]int) {
		text := scrape(t, c)
		for field, n := range values {
			assert.Equal(t, 1, strings.Count(text, fmt.Sprintf("} %d\n", n)), field)
		}
		problems, err := testutil.CollectAndLint(c)
		assert.NoError(t, err)
		assert.Empty(t, problems)
	}
	collector := rdmaprom.NewCollector(rdmaprom.Config{})
	conn, values := numbered[qpactor.ConnStats]()
	remove, err := collector.AddConn("c", conn)
	require.NoError(t, err)
	check(collector, values)
	remove()

	endpoint, values := numbered[qpactor.EndpointStats]()
	remove, err = collector.AddEndpoint("e", endpoint)
	require.NoError(t, err)
	check(collector, values)
	assert.Contains(t, scrape(t, collector), `{ud_endpoint="e"}`, "the Prometheus Operator has a label named endpoint")
	remove()

	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	defer l.Close()
	_, err = collector.AddLoop("l", l)
	require.NoError(t, err)
	check(collector, nil)
	figures := reflect.TypeFor[loop.Stats]().NumField() - 1 + reflect.TypeFor[loop.CloseCounts]().NumField()
	assert.Equal(t, figures, testutil.CollectAndCount(collector))
}

func TestTheSeriesAreBounded(t *testing.T) {
	collector, conn := rdmaprom.NewCollector(rdmaprom.Config{MaxWatched: 1}), fixed[qpactor.ConnStats]{}
	remove, err := collector.AddConn("a", conn)
	require.NoError(t, err)
	for name, want := range map[string]string{"a": rdmaprom.ErrNameTaken.Error(), "b": rdmaprom.ErrTooMany.Error(), "\xff": "UTF-8"} {
		harmless, err := collector.AddConn(name, conn)
		assert.ErrorContains(t, err, want)
		harmless()
	}
	assert.Contains(t, scrape(t, collector), `conn="a"`)

	remove()
	_, err = collector.AddConn("a", conn)
	require.NoError(t, err)
	remove()
	assert.Contains(t, scrape(t, collector), `conn="a"`, "a second remove leaves the name's new holder alone")
}

func Example() {
	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	collector := rdmaprom.NewCollector(rdmaprom.Config{})
	if _, err := collector.AddLoop("main", l); err != nil {
		log.Fatal(err)
	}
	prometheus.NewRegistry().MustRegister(collector) // and serve it with promhttp

	text, err := testutil.CollectAndFormat(collector, expfmt.TypeTextPlain, "rdmaloop_loop_connections")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(string(text))
	// Output:
	// # HELP rdmaloop_loop_connections Connections that have not yet ended.
	// # TYPE rdmaloop_loop_connections gauge
	// rdmaloop_loop_connections{loop="main"} 0
}
