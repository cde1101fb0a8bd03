#!/usr/bin/env bash
# Runs the release's echo and blobstore, built from git, against the present ones: in both roles, on
# the embedded provider and on Soft-RoCE. With SIW=1 it runs on siw too.
source "$(dirname "$0")/lib.sh"

# pair SERVER CLIENT MODE SIZE...: starts one echo program as the server, and runs another against
# it for each message size. The last size must be the largest.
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

# store SERVER CLIENT SIZE...: starts one blobstore as the server, and runs another against it for
# each block size. Small blocks travel in messages, and large ones through offers.
store() {
  local server=$1 client=$2 size
  shift 2
  serve "$BIN/$server" -listen "$HOST:0" -capacity $((8 * ${*: -1}))
  await grep -q '^listening ' "$OUT/server"
  for size; do
    client "$BIN/$client" -dial "$(sed -n 's/^listening on //p' "$OUT/server")" -size "$size" -for 100ms \
      ${RAILS:+-rails "$RAILS"} && says client "0 calls cut short, 0 lost" || return
  done
  kill "$SERVER" && served
}

# both_roles STACK SIZE...: runs all checks. The sizes are those of the managed echo's messages.
both_roles() {
  local LIMIT=90 stack=$1
  shift
  check "$stack: released client, present server" pair echo released-echo -raw=false "$@"
  check "$stack: present client, released server" pair released-echo echo -raw=false "$@"
  check "$stack: released raw client, present server" pair echo released-echo -raw 4096
  check "$stack: present raw client, released server" pair released-echo echo -raw 4096
  check "$stack: released rpc client, present server" store blobstore released-blobstore 4096 32768 1048576
  check "$stack: present rpc client, released server" store released-blobstore blobstore 4096 32768 1048576
  RAILS=2 check "$stack: present rpc client with -rails, released server" store released-blobstore blobstore 1048576
}

on_rxe() { both_roles Soft-RoCE 20000; }
on_siw() { both_roles siw 20000; }

outside() {
  local release name
  build echo blobstore
  release=$(scripts/release) || exit
  for name in echo blobstore; do
    go build -C "$release" -buildvcs=false -ldflags=-w -o "$BIN/released-$name" "./examples/$name" || exit
  done
  RDMALOOP_PROVIDER=soft both_roles soft 0 64 20000 2000000
  guest on_rxe
  [[ -z ${SIW:-} ]] || guest --siw on_siw
}

main "$@"
