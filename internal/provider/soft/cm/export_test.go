//go:build linux

package cm

var IsHangUp = isHangUp

func (m *Manager) EndLingerers() { m.base.Engines.BeforePumpStops() }
