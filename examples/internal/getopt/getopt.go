// Package getopt parses a command line as C's getopt does, so that the examples that stand in for
// C tools take the same spellings as the originals: -c 4, -c4 and -vVc4.
//
// A name of more than one letter makes a long option, which is given as --name VALUE or
// --name=VALUE. An option that is not given leaves its variable as it was. Unlike C's atoi, the
// numeric options refuse a value that is not a number, or is out of range.
package getopt

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// ErrHelp is what [Set.Parse] returns for -h or --help.
var ErrHelp = errors.New("help was asked for")

// Set is a program's options. The zero value has none.
type Set struct {
	options []option
}

type option struct {
	name string
	// argument names the option's value in the usage. It is empty if the option takes no value.
	argument string
	help     string
	set      func(value string) error
}

func (o option) takesValue() bool { return o.argument != "" }

func (o option) String() string {
	if len(o.name) == 1 {
		return "-" + o.name
	}
	return "--" + o.name
}

// Func adds an option that calls set with its value. The usage shows that value as argument. If
// argument is empty, the option takes no value.
func (s *Set) Func(name, argument, help string, set func(value string) error) {
	s.options = append(s.options, option{name: name, argument: argument, help: help, set: set})
}

// Bool adds an option without a value.
func (s *Set) Bool(p *bool, name, help string) {
	s.Func(name, "", help, func(string) error {
		*p = true
		return nil
	})
}

// Text adds an option with any value.
func (s *Set) Text(p *string, name, argument, help string) {
	s.Func(name, argument, help, func(value string) error {
		*p = value
		return nil
	})
}

// Int adds an option whose value is a decimal number from low to high.
func (s *Set) Int(p *int, name, argument string, low, high int, help string) {
	s.Func(name, argument, help, numberSetter(p, 10, low, high))
}

// IntAnyBase adds an option whose value is a number from low to high. The number may be decimal,
// hexadecimal (0x1f) or octal (017).
func (s *Set) IntAnyBase(p *int, name, argument string, low, high int, help string) {
	const baseFromPrefix = 0
	s.Func(name, argument, help, numberSetter(p, baseFromPrefix, low, high))
}

func numberSetter(p *int, base, low, high int) func(string) error {
	return func(value string) error {
		n, err := strconv.ParseInt(value, base, 0)
		if err != nil || int(n) < low || int(n) > high {
			return fmt.Errorf("want a number from %d to %d", low, high)
		}
		*p = int(n)
		return nil
	}
}

// Duration adds an option whose value is a time such as 500ms, or a number of seconds.
func (s *Set) Duration(p *time.Duration, name, argument, help string) {
	s.Func(name, argument, help, func(value string) error {
		if _, err := strconv.ParseFloat(value, 64); err == nil {
			value += "s"
		}
		d, err := time.ParseDuration(value)
		if err != nil || d < 0 {
			return errors.New("want a time such as 10s or 500ms")
		}
		*p = d
		return nil
	})
}

// Parse reads the arguments that follow the program's name. The tools take no operands, so an
// operand is an error.
func (s *Set) Parse(args []string) error {
	for len(args) > 0 {
		word := args[0]
		var err error
		switch {
		case word == "--" && len(args) == 1:
			return nil
		case word == "--":
			return fmt.Errorf("unexpected argument %q", args[1])
		case strings.HasPrefix(word, "--"):
			args, err = s.parseLong(word[2:], args[1:])
		case len(word) > 1 && word[0] == '-':
			args, err = s.parseCluster(word[1:], args[1:])
		default:
			return fmt.Errorf("unexpected argument %q", word)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// parseLong parses word, which is a long option without its dashes. The arguments after it are in
// args, and parseLong returns those that it has not used.
func (s *Set) parseLong(word string, args []string) (rest []string, err error) {
	name, value, hasValue := strings.Cut(word, "=")
	o, err := s.find("--" + name)
	if err != nil {
		return nil, err
	}
	switch {
	case hasValue && !o.takesValue():
		return nil, fmt.Errorf("option %s takes no value", o)
	case !hasValue && o.takesValue():
		return o.applyNext(args)
	default:
		return args, o.apply(value)
	}
}

// parseCluster parses the short options that follow one dash, and returns the arguments that it has
// not used. An option that takes a value ends the cluster: its value is the rest of the letters or,
// if there are none, the next argument.
func (s *Set) parseCluster(letters string, args []string) (rest []string, err error) {
	for i, letter := range letters {
		o, err := s.find("-" + string(letter))
		if err != nil {
			return nil, err
		}
		if o.takesValue() {
			if value := letters[i+1:]; value != "" {
				return args, o.apply(value)
			}
			return o.applyNext(args)
		}
		if err := o.apply(""); err != nil {
			return nil, err
		}
	}
	return args, nil
}

func (s *Set) find(spelling string) (option, error) {
	for _, o := range s.options {
		if o.String() == spelling {
			return o, nil
		}
	}
	if spelling == "-h" || spelling == "--help" {
		return option{}, ErrHelp
	}
	return option{}, fmt.Errorf("unknown option %q", spelling)
}

// applyNext sets the option from the first of args, and returns the others.
func (o option) applyNext(args []string) (rest []string, err error) {
	if len(args) == 0 {
		return nil, fmt.Errorf("option %s needs a value (%s)", o, o.argument)
	}
	return args[1:], o.apply(args[0])
}

func (o option) apply(value string) error {
	if err := o.set(value); err != nil {
		return fmt.Errorf("option %s %q: %w", o, value, err)
	}
	return nil
}

// Usage returns the line "usage: program", and below it a tab-indented line for each option.
func (s *Set) Usage(program string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "usage: %s\n", program)
	for _, o := range s.options {
		spelling := o.String()
		if o.takesValue() {
			spelling += " " + o.argument
		}
		fmt.Fprintf(&b, "\t%-24s %s\n", "["+spelling+"]", o.help)
	}
	return b.String()
}
