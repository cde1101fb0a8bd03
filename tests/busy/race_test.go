//go:build race

package busy

const raceDetector = true
