// Package ctool has what the examples that stand in for librdmacm's C tools share: their common
// options, their closing lines and exit statuses, and a way to wait for callbacks.
package ctool

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
)

// ExitUsage is the status with which ucmatose, udaddy and mckey answer a wrong command line.
const ExitUsage = 1

// Parse reads the command line. After a mistake or -h it prints the usage and exits with status.
func Parse(name string, set *getopt.Set, status int) {
	err := set.Parse(os.Args[1:])
	if err == nil {
		return
	}
	if !errors.Is(err, getopt.ErrHelp) {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
	}
	fmt.Print(set.Usage(name))
	os.Exit(status)
}

// Load holds the options that say how much ucmatose, udaddy and mckey send.
type Load struct {
	// Each of the Connections carries Count messages of Size bytes.
	Connections, Count, Size int
	// Timeout is how long to wait without progress. Zero means for ever.
	Timeout time.Duration
}

// AddOptions adds -c, -C and -S, with the defaults of the C tools. It also adds --timeout, whose
// default is the value that l.Timeout has at the time of the call.
func (l *Load) AddOptions(set *getopt.Set) {
	l.Connections = 1
	l.Count = 10
	l.Size = 100
	set.Int(&l.Connections, "c", "connections", 1, 1<<20, "how many connections (default 1)")
	set.Int(&l.Count, "C", "message_count", 0, 1<<20, "messages on each connection (default 10)")
	set.Int(&l.Size, "S", "message_size", 0, 1<<30, "bytes in each message (default 100)")
	set.Duration(&l.Timeout, "timeout", "time",
		fmt.Sprintf("give up after this long without progress; 0 is never (default %v)", l.Timeout))
}

// Messages returns how many messages each connection carries one way. Like the C tools, it counts
// none if they would be empty.
func (l *Load) Messages() int {
	if l.Size == 0 {
		return 0
	}
	return l.Count
}

// DatagramQueues returns the sizes of the two queues of an endpoint that receives the load: the
// receives that it posts (RecvDepth), and the datagrams that may wait for its callback
// (MailboxSize). A peer sends all its datagrams at once, and any that find no room are dropped.
func (l *Load) DatagramQueues() (recvDepth, mailboxSize int) {
	const minDepth, maxDepth = 16, 8192
	recvDepth = min(max(l.Messages(), minDepth), maxDepth)
	return recvDepth, max(l.Messages(), 1)
}
