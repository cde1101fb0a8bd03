#!/usr/bin/env bash
# Runs the release's examples/echo, built from git, against the present one: in both roles, on all three stacks.
source "$(dirname "$0")/lib.sh"

# pair SERVER CLIENT MODE SIZE...
pair() {
  local server=$1 client=$2 mode=$3 size
  shift 3
  serve "$BIN/$server" -listen "$HOST:0" "$mode" -size "${*: -1}"
  await grep -q '^listening ' "$OUT/server"
  for size; do
    client "$BIN/$client" -dial "$(sed -n 's/^listening //p' "$OUT/server")" "$mode" -size "$size" \
      -conns 2 -count $((size > 100000 ? 2 : 100)) -timeout 30s && says client "all correct" || return
  done
  kill "$SERVER" && served
  # The server logs each connection that did not end cleanly.
  ! grep -F "connection closed" "$OUT/server.err"
}

both_roles() {
  local LIMIT=90
  check "$1: released client, present server" pair echo released -raw=false 0 64 20000 2000000
  check "$1: present client, released server" pair released echo -raw=false 0 64 20000 2000000
  check "$1: released raw client, present server" pair echo released -raw 64 4096
  check "$1: present raw client, released server" pair released echo -raw 64 4096
}

on_rxe() { both_roles Soft-RoCE; }
on_siw() { both_roles siw; }

outside() {
  local release
  build echo
  release=$(scripts/release) && go build -C "$release" -buildvcs=false -ldflags=-w -o "$BIN/released" ./examples/echo || exit
  RDMALOOP_PROVIDER=soft both_roles soft
  guest on_rxe
  guest --siw on_siw
}

main "$@"
