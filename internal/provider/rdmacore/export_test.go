//go:build cgo && linux

package rdmacore

// HideHotplugEvents makes the process as deaf to them as it is in some containers, until restore is called.
func HideHotplugEvents() (restore func() error) {
	w := runningWatcher.Load()
	w.drop(w.uevents)
	return func() error { return w.add(w.uevents) }
}
