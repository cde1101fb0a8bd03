//go:build !race

package busy

const raceDetector = false
