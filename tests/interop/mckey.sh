#!/usr/bin/env bash
# Runs the mckey example against librdmacm's mckey between two guests on Soft-RoCE. Ours is in the
# first guest and the C tool in the second. They keep in step through files in $WORK, which are
# named after the exchange: a, b, c or d.
source "$(dirname "$0")/lib.sh"

# receive NAME COMMAND...: runs a receiver, says when it has joined, and keeps its output.
receive() {
  local name=$1
  shift
  serve stdbuf -oL "$@"
  await grep -q "joined dgid" "$OUT/server" && touch "$WORK/$name.joined" && served &&
    says server "data transfers complete" && cp "$OUT/server" "$WORK/$name.receiver"
}

# send NAME COMMAND...: runs a sender once that receiver has joined. It begins to send 3 s later.
send() {
  local name=$1
  shift
  await test -e "$WORK/$name.joined" && client "$@" -s && cp "$OUT/client" "$WORK/$name.sender"
}

# same_lines FILE FILE: waits for the other guest to finish, and compares two outputs. They are from
# different groups, so the groups' addresses are left out.
same_lines() {
  await test -e "$WORK/$1" && await test -e "$WORK/$2" && await test -e "$WORK/c.done" &&
    diff <(sed 's/239\.1\.1\.[0-9]*//' "$WORK/$1") <(sed 's/239\.1\.1\.[0-9]*//' "$WORK/$2")
}

ours() {
  export RDMALOOP_PROVIDER=rdmacore
  LIMIT=60 check "our mckey receives from the C tool" receive a "$BIN/mckey" -m 239.1.1.1 -b "$HOST"
  check "our mckey sends to the C tool" send b "$BIN/mckey" -m 239.1.1.2 -b "$HOST"
  check "our mckey receives on 3 QPs, by the route to the group" by_route
  check "our mckey sends a full MTU as a send-only member" \
    send d "$BIN/mckey" -m 239.1.1.4 -b "$HOST" -o -l -S 1024 -C 100 --delay 1
  check "our receiver prints what the C tool does" same_lines a.receiver b.receiver
  check "our sender prints what the C tool does" same_lines a.sender b.sender
}

by_route() { ip route replace 239.1.1.3/32 dev eth0 && receive c "$BIN/mckey" -m 239.1.1.3 -c 3; }

# The C sender exits without waiting for its sends to complete. It runs at idle priority, so that
# the device handles them first.
theirs() {
  LIMIT=60 check "the C mckey sends to ours" send a chrt -i 0 mckey -m 239.1.1.1 -b "$HOST"
  check "the C mckey receives from ours" receive b mckey -m 239.1.1.2 -b "$HOST"
  check "the C mckey sends to our 3 QPs" send c chrt -i 0 mckey -m 239.1.1.3 -b "$HOST"
  check "the C mckey receives a full MTU" receive d mckey -m 239.1.1.4 -b "$HOST" -S 1024 -C 100
  touch "$WORK/c.done"
}

outside() {
  build mckey
  guest --peer theirs ours
}

main "$@"
