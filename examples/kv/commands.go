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

// arguments is how many each command takes.
var arguments = map[string]int{"set": 2, "load": 2, "get": 1, "delete": 1, "watch": 1, "stats": 0}

// splitCommands checks the whole command line before any of it runs.
func splitCommands(words []string) (commands [][]string, err error) {
	for len(words) > 0 {
		n, ok := arguments[words[0]]
		if !ok || len(words) <= n {
			return nil, fmt.Errorf("%q is not a command, or lacks an argument", words[0])
		}
		commands, words = append(commands, words[:n+1]), words[n+1:]
	}
	return commands, nil
}

func runCommand(ctx context.Context, c *client, name string, args []string) (err error) {
	switch name {
	case "set":
		_, err = c.call(ctx, request{opSet, args[0], []byte(args[1])})
	case "load":
		var data []byte
		if data, err = readValue(args[1]); err == nil {
			_, err = c.call(ctx, request{opSet, args[0], data})
		}
	case "delete":
		_, err = c.call(ctx, request{op: opDelete, key: args[0]})
	case "get":
		var line string
		if line, err = describe(ctx, c, args[0]); err == nil {
			fmt.Println(line)
		}
	case "watch":
		err = watch(ctx, c, args[0])
	case "stats":
		var r reply
		if r, err = c.call(ctx, request{op: opStats}); err == nil {
			fmt.Printf("%q\n", r.body)
		}
	}
	return err
}

func readValue(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxValue+1))
	if len(data) > maxValue {
		return nil, fmt.Errorf("%s has more than a value's %d bytes", path, maxValue)
	}
	return data, err
}

func describe(ctx context.Context, c *client, key string) (string, error) {
	data, from, err := c.get(ctx, key)
	if len(data) > maxSmall {
		return fmt.Sprintf("%d bytes with SHA-256 %x (%s)", len(data), sha256.Sum256(data), from), err
	}
	return fmt.Sprintf("%q (%s)", data, from), err
}

// watch gets key ten times a second, and prints each result that differs from the last.
func watch(ctx context.Context, c *client, key string) error {
	for last, tick := "", time.Tick(100*time.Millisecond); ; <-tick {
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
	}
}
