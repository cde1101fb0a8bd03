package rdmaprom

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
)

// watchlist holds the watched objects of one kind, such as loops. S is the type of their stats.
type watchlist[S any] struct {
	kind  string
	limit int
	// samples must list the same series in the same order whatever the stats, since descs describes
	// them by index.
	samples func(S) []sample
	descs   []*prometheus.Desc

	mu sync.Mutex
	// watched has the Stats method of each object, by name.
	watched map[string]func() S
}

// init prepares an empty list. Its metrics are named rdmaloop_<kind>_*, and carry each object's
// name in the given label.
func (w *watchlist[S]) init(kind, label string, limit int, samples func(S) []sample) {
	w.kind = kind
	w.limit = limit
	w.samples = samples
	w.watched = map[string]func() S{}
	var zero S
	for _, s := range samples(zero) {
		desc := prometheus.NewDesc("rdmaloop_"+kind+"_"+s.name, s.help, []string{label}, s.labels)
		w.descs = append(w.descs, desc)
	}
}

func (w *watchlist[S]) add(name string, stats func() S) (remove func(), err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case !utf8.ValidString(name):
		err = errors.New("a label must be valid UTF-8")
	case w.watched[name] != nil:
		err = ErrNameTaken
	case len(w.watched) >= w.limit:
		err = ErrTooMany
	}
	if err != nil {
		return func() {}, fmt.Errorf("watch %s %q: %w", w.kind, name, err)
	}
	w.watched[name] = stats
	// A second call must not remove another object that has since taken the name.
	return sync.OnceFunc(func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.watched, name)
	}), nil
}

func (w *watchlist[S]) describe(to chan<- *prometheus.Desc) {
	for _, desc := range w.descs {
		to <- desc
	}
}

// collect sends the metrics of every watched object. It works on a copy of the list, so that a slow
// scrape never holds up a callback that adds or removes one.
func (w *watchlist[S]) collect(to chan<- prometheus.Metric) {
	w.mu.Lock()
	watched := maps.Clone(w.watched)
	w.mu.Unlock()
	for name, stats := range watched {
		for i, s := range w.samples(stats()) {
			to <- prometheus.MustNewConstMetric(w.descs[i], s.valueType, s.value, name)
		}
	}
}
