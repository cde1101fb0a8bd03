#!/usr/bin/env bash
# Runs examples/blobstore on the embedded provider, on Soft-RoCE and on siw. See lib.sh for the
# settings.
source "$(dirname "$0")/lib.sh"

ADDRESS=$HOST:7491

# start_server CAPACITY: starts a server that stores up to CAPACITY bytes.
start_server() {
  serve "$BIN/blobstore" -listen "$ADDRESS" -capacity "$1" && await grep -q listening "$OUT/server"
}

in_one_process() { client "$BIN/blobstore" && says client MB/s; }

# sizes LARGEST: runs a client for each of three block sizes, up to LARGEST bytes.
sizes() {
  start_server $((8 * $1)) || return
  for size in 4096 262144 "$1"; do
    client "$BIN/blobstore" -dial "$ADDRESS" -size "$size" -for 100ms &&
      says client "0 calls cut short, 0 lost" || return
  done
  kill "$SERVER" && served
}

# restart SIGNAL: ends the server with SIGNAL while a client runs, and starts another. The client
# must store its blocks again and succeed.
restart() {
  start_server $((8 << 20)) || return
  client "$BIN/blobstore" -dial "$ADDRESS" -size 262144 -for 2s &
  local client_pid=$!
  await grep -qs stored "$OUT/client"
  kill "-$1" "$SERVER"
  if [[ $1 == KILL ]]; then wait "$SERVER"; else served || return; fi
  start_server $((8 << 20)) && wait $client_pid && says client "put the lost blocks again" || return
  [[ $1 == KILL ]] || says client " 0 calls cut short" || return
  kill "$SERVER" && served
}

# checks STACK MIB: runs all checks, with blocks of up to MIB MiB. A guest is slow, and gets smaller
# blocks.
checks() {
  check "$1: both sides in one process" in_one_process
  LIMIT=90 check "$1: blocks of 4 KiB to $2 MiB" sizes $(($2 << 20))
  LIMIT=60 check "$1: a graceful restart" restart TERM
  LIMIT=60 check "$1: a crash and a restart" restart KILL
}

on_rxe() { checks Soft-RoCE 4; }
on_siw() { checks siw 4; }

outside() {
  build blobstore
  RDMALOOP_PROVIDER=soft checks embedded 16
  guest on_rxe
  guest --siw on_siw
}

main "$@"
