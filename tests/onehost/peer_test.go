//go:build linux

package onehost

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// The peer obeys these messages, and ignores all others.
const (
	// askCarrier is answered with the peer's carrier, as one byte.
	askCarrier = "carrier?"
	// Each of these has the peer send a burst, and then do what it says.
	burstAndStay  = "burst"
	burstAndClose = "burst and close"
	burstAndExit  = "burst and exit"
	// floodAndExit has the peer send until nothing more is taken, say how many messages have left,
	// and exit.
	floodAndExit = "flood and exit"
	// pauseAndAwaitSignal has the peer take no more messages, and abort at SIGUSR1.
	pauseAndAwaitSignal = "pause"
)

// A burst is numbered messages. There are more than a raw connection has receives, and they take up
// more than half of a ring.
const (
	burstLength      = 40
	burstMessageSize = 4000
)

func burstMessage(number int) []byte { return bytes.Repeat([]byte{byte(number)}, burstMessageSize) }

// must ends a role, which has no test to fail.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// peerMain makes one connection, and obeys the messages on it until it is killed.
func peerMain() {
	flags := flag.NewFlagSet("peer", flag.ExitOnError)
	dial := flags.String("dial", "", "the address to dial, in place of listening")
	raw := flags.Bool("raw", false, "use a raw connection")
	forbidden := flags.String("forbid", "", "the call that a seccomp filter fails")
	user := flags.Int("user", 0, "the user and group to become")
	hoard := flags.Bool("hoard", false, "hold every free descriptor from OnOpen until SIGUSR1")
	ask := flags.Bool("ask", false, "keep the connection busy, and say when both ends share memory")
	check(flags.Parse(os.Args[1:]))
	if *user != 0 {
		check(errors.Join(syscall.Setgroups(nil), syscall.Setgid(*user), syscall.Setuid(*user)))
	}
	if *forbidden != "" {
		forbid(*forbidden)
	}
	signal.Notify(signals, unix.SIGUSR1)

	handler := qpactor.Handler{OnMessage: obey, OnOpen: func(c *qpactor.Conn) {
		if *hoard {
			hoardDescriptors()
		}
		if *ask {
			check(c.Send([]byte(askCarrier)))
		}
		fmt.Println("open")
	}}
	if *ask {
		handler.OnMessage = askAgain
	}
	l := must(loop.New(loop.Config{}))
	config := qpactor.Config{Raw: *raw}
	if *dial == "" {
		fmt.Println("listening", must(qpactor.Listen(l, testenv.ListenAddr(), config, handler)).Addr())
	} else {
		must(qpactor.Dial(context.Background(), l, *dial, config, handler))
	}
	time.Sleep(time.Hour)
}

// signals gets the peer's SIGUSR1.
var signals = make(chan os.Signal, 1)

func obey(c *qpactor.Conn, m qpactor.Message) {
	switch command := string(m.Data); command {
	case askCarrier:
		check(c.Send([]byte{byte(c.Stats().Carrier)}))
	case burstAndStay, burstAndClose, burstAndExit:
		go burst(c, command)
	case floodAndExit:
		go flood(c)
	case pauseAndAwaitSignal:
		c.Pause()
		fmt.Println("paused")
		go func() {
			<-signals
			c.Abort(nil)
		}()
	}
}

func burst(c *qpactor.Conn, command string) {
	for i := range burstLength {
		check(c.SendContext(context.Background(), burstMessage(i)))
	}
	if command == burstAndClose {
		check(c.Close())
		return
	}
	check(c.Flush(context.Background()))
	fmt.Println("flushed")
	if command == burstAndExit {
		os.Exit(0)
	}
}

func flood(c *qpactor.Conn) {
	for sent := 0; ; sent++ {
		check(c.SendContext(context.Background(), burstMessage(sent)))
		ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
		err := c.Flush(ctx)
		cancel()
		if err != nil {
			fmt.Println("sent", sent)
			os.Exit(0)
		}
	}
}

func askAgain(c *qpactor.Conn, m qpactor.Message) {
	if verbs.Carrier(m.Data[0]) == verbs.CarrierSharedMemory && c.Stats().Carrier == verbs.CarrierSharedMemory {
		fmt.Println("sharing as user", os.Geteuid())
		return
	}
	check(c.Send([]byte(askCarrier)))
}

// hoardDescriptors uses up the process's descriptors until SIGUSR1.
func hoardDescriptors() {
	check(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 128, Max: 128}))
	var hoard []int
	for {
		fd, err := unix.Dup(unix.Stdout)
		if err != nil {
			break
		}
		hoard = append(hoard, fd)
	}
	go func() {
		<-signals
		for _, fd := range hoard {
			check(unix.Close(fd))
		}
	}()
}

// forbiddenCall is the system calls with that number in which the masked argument has that value.
type forbiddenCall struct{ number, argument, mask, value uint32 }

var forbiddenCalls = map[string]forbiddenCall{
	"memfd":       {number: unix.SYS_MEMFD_CREATE},
	"timerfd":     {number: unix.SYS_TIMERFD_CREATE},
	"Unix socket": {number: unix.SYS_SOCKET, mask: 0xffff, value: unix.AF_UNIX},
	"ioctl":       {number: unix.SYS_IOCTL, argument: 1, mask: 0xffff, value: 'T' << 8},
}

// forbid makes the named call fail with EPERM in all threads, as a container's sandbox would.
func forbid(name string) {
	call := forbiddenCalls[name]
	// These are offsets in struct seccomp_data, for the low half of a little-endian argument.
	const numberAt, argumentsAt = 0, 16
	const load, equals = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	filter := []unix.SockFilter{
		{Code: load, K: numberAt},
		{Code: equals, K: call.number, Jf: 4},
		{Code: load, K: argumentsAt + 8*call.argument},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: call.mask},
		{Code: equals, K: call.value, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	check(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP,
		unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		log.Fatal("install a seccomp filter: ", errno)
	}
}
