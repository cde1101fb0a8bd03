#!/usr/bin/env bash
# Runs examples/blobstore on the embedded provider, on Soft-RoCE and on siw. See lib.sh for the settings.
source "$(dirname "$0")/lib.sh"

ADDRESS=$HOST:7491

start_server() {
  serve "$BIN/blobstore" -listen "$ADDRESS" -capacity "$1" && await grep -q listening "$OUT/server"
}

alone() { client "$BIN/blobstore" && says client MB/s; }

sizes() {
  start_server $((104 << 20)) || return
  for size in 4096 1048576 16777216; do
    client "$BIN/blobstore" -dial "$ADDRESS" -size $size -for 100ms && says client "0 calls cut short, 0 lost" || return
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

checks() {
  check "$1: both sides in one process" alone
  LIMIT=90 check "$1: blocks of 4 KiB, 1 MiB and 16 MiB" sizes
  check "$1: a graceful restart" restart TERM
  check "$1: a crash and a restart" restart KILL
}

on_rxe() { checks Soft-RoCE; }
on_siw() { checks siw; }

outside() {
  build blobstore
  RDMALOOP_PROVIDER=soft checks embedded
  guest on_rxe
  guest --siw on_siw
}

main "$@"
