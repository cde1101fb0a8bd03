package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"time"
)

const watchInterval = 100 * time.Millisecond

// command is one of the client's commands, as it stands on the command line.
type command struct {
	name string
	args []string
}

// argumentCounts says how many arguments each command takes.
var argumentCounts = map[string]int{"set": 2, "load": 2, "get": 1, "delete": 1, "watch": 1, "stats": 0}

// parseCommands splits words into commands, so that a mistake is found before any command runs.
func parseCommands(words []string) ([]command, error) {
	var commands []command
	for len(words) > 0 {
		name, rest := words[0], words[1:]
		count, known := argumentCounts[name]
		if !known || len(rest) < count {
			return nil, fmt.Errorf("%q is not a command, or lacks an argument", name)
		}
		commands = append(commands, command{name: name, args: rest[:count]})
		words = rest[count:]
	}
	return commands, nil
}

func (cmd command) run(ctx context.Context, c *client) error {
	switch cmd.name {
	case "set":
		return c.set(ctx, cmd.args[0], []byte(cmd.args[1]))
	case "load":
		return load(ctx, c, cmd.args[0], cmd.args[1])
	case "delete":
		return c.delete(ctx, cmd.args[0])
	case "get":
		return printValue(ctx, c, cmd.args[0])
	case "watch":
		return watch(ctx, c, cmd.args[0])
	default:
		return printStats(ctx, c)
	}
}

// load stores the bytes of a file.
func load(ctx context.Context, c *client, key, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxValueSize+1))
	if err != nil {
		return err
	}
	if len(data) > maxValueSize {
		return fmt.Errorf("%s has more than a value's %d bytes", path, maxValueSize)
	}
	return c.set(ctx, key, data)
}

func printValue(ctx context.Context, c *client, key string) error {
	line, err := describe(ctx, c, key)
	if err != nil {
		return err
	}
	fmt.Println(line)
	return nil
}

// describe gets a key, and returns a line with its value, or a large value's hash, and how it came.
func describe(ctx context.Context, c *client, key string) (string, error) {
	data, from, err := c.get(ctx, key)
	if err != nil {
		return "", err
	}
	if len(data) > maxSmallValueSize {
		return fmt.Sprintf("%d bytes with SHA-256 %x (%s)", len(data), sha256.Sum256(data), from), nil
	}
	return fmt.Sprintf("%q (%s)", data, from), nil
}

// watch gets a key at intervals until ctx ends, and prints each result that differs from the last.
func watch(ctx context.Context, c *client, key string) error {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	last := ""
	for {
		line, err := describe(ctx, c, key)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, errMissing):
			line = err.Error()
		case err != nil:
			return err
		}
		if line != last {
			fmt.Println(line)
			last = line
		}
		<-ticker.C
	}
}

func printStats(ctx context.Context, c *client) error {
	r, err := c.call(ctx, request{opcode: opStats})
	if err != nil {
		return err
	}
	fmt.Printf("%q\n", r.body)
	return nil
}
