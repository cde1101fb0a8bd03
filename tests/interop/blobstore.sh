#!/usr/bin/env bash
# Runs examples/blobstore on the embedded provider, on Soft-RoCE and on siw. See lib.sh for the settings.
source "$(dirname "$0")/lib.sh"

ADDRESS=$HOST:7491

start_server() {
  serve "$BIN/blobstore" -listen "$ADDRESS" -capacity "$1" && await grep -q listening "$OUT/server"
}

alone() { client "$BIN/blobstore" && says client MB/s; }

# sizes LARGEST
sizes() {
  start_server $((8 * $1)) || return
  for size in 4096 262144 "$1"; do
    client "$BIN/blobstore" -dial "$ADDRESS" -size "$size" -for 100ms && says client "0 calls cut short, 0 lost" || return
  done
  kill "$SERVER" && served
}

# restart SIGNAL: the server is replaced under a client, which must put its blocks again and end well.
restart() {
  start_server $((8 << 20)) || return
  client "$BIN/blobstore" -dial "$ADDRESS" -size 262144 -for 2s &
  local checking=$!
  await grep -qs stored "$OUT/client"
  kill "-$1" "$SERVER"
  if [[ $1 == KILL ]]; then wait "$SERVER"; else served || return; fi
  start_server $((8 << 20)) && wait $checking && says client "put the lost blocks again" || return
  [[ $1 == KILL ]] || says client " 0 calls cut short" || return
  kill "$SERVER" && served
}

# checks STACK MIB: the largest blocks are smaller in a guest, which is slow.
checks() {
  check "$1: both sides in one process" alone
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
