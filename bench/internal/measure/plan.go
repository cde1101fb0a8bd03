package measure

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"time"
)

// turnLimit ends a turn that hangs.
const turnLimit = 10 * time.Minute

// Plan says how to run rows.
type Plan struct {
	Turns  int
	Length time.Duration
	// ProfileDir, if set, gets a CPU profile for each side.
	ProfileDir string
	// Progress gets a line for each turn.
	Progress io.Writer
}

// Run gives every side of the rows one turn in each round. Every other round goes in reverse, so
// that a drift in the machine's speed favours nobody. A side that fails is left out of the results,
// and the others carry on. The results are nil only if ctx has ended.
func (p Plan) Run(ctx context.Context, rows []Row) (Results, error) {
	sides := sidesOf(rows)
	results := Results{}
	failed := map[*Side]bool{}
	var failures error
	for round := 1; round <= p.Turns; round++ {
		for _, side := range sides {
			if failed[side] {
				continue
			}
			sample, err := p.turn(ctx, side)
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			if err != nil {
				fmt.Fprintf(p.Progress, "%d/%d %-20s failed: %v\n", round, p.Turns, side.Name, err)
				failures = errors.Join(failures, fmt.Errorf("%s, turn %d: %w", side.Name, round, err))
				failed[side] = true
				delete(results, side)
				continue
			}
			fmt.Fprintf(p.Progress, "%d/%d %-20s %s\n", round, p.Turns, side.Name, sample)
			results[side] = append(results[side], sample)
		}
		slices.Reverse(sides)
	}
	return results, failures
}

// sidesOf lists each side once, in the order in which the rows first name them.
func sidesOf(rows []Row) []*Side {
	var sides []*Side
	for _, row := range rows {
		for _, side := range row.sides() {
			if !slices.Contains(sides, side) {
				sides = append(sides, side)
			}
		}
	}
	return sides
}

func (p Plan) turn(ctx context.Context, side *Side) (Sample, error) {
	window := Window{Length: p.Length}
	if p.ProfileDir != "" {
		window.Profile = filepath.Join(p.ProfileDir, side.Name)
	}
	limit := turnLimit + 2*p.Length
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the turn did not end within %v", limit))
	defer cancel()
	return side.Turn(ctx, window)
}
