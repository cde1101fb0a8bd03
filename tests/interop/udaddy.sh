#!/usr/bin/env bash
# Runs the udaddy example against librdmacm's udaddy, in one guest on Soft-RoCE.
source "$(dirname "$0")/lib.sh"

# pair SERVER CLIENT: runs a server and then a client, each given as one string of words. Both must
# exit with status 0.
# shellcheck disable=SC2086
pair() { serve $1 && await_listener 7174 && client $2 && served; }

# roles HOST OPTION...: ours serves the C client and then calls the C server. In each role it must
# print what the C tool printed in that role.
roles() {
  local host=$1 bind=
  shift
  [[ $host == *:* ]] && bind="-b $host"
  pair "$BIN/udaddy $bind $*" "udaddy -s $host $*" || fail "with our server" || return
  mv "$OUT/server" "$OUT/our-server" && mv "$OUT/client" "$OUT/c-client"
  pair "udaddy $bind $*" "$BIN/udaddy -s $host $*" || fail "with our client" || return
  diff "$OUT/server" "$OUT/our-server" && diff "$OUT/c-client" "$OUT/client" && says client "data transfers complete"
}

# ends_alike OPTION...: a run that fails must give the C tool's output and exit status.
ends_alike() {
  udaddy "$@" >"$OUT/theirs"
  local theirs=$?
  "$BIN/udaddy" "$@" >"$OUT/ours"
  ((theirs == $? && theirs != 0)) || fail "the exit statuses differ, or are 0" || return
  diff "$OUT/theirs" "$OUT/ours"
}

on_rxe() {
  export RDMALOOP_PROVIDER=rdmacore
  check "udaddy, both roles, -c 20" roles "$HOST" -c 20
  check "udaddy, both roles, IPv6 and a full MTU" roles "$HOST6" -C 50 -S 1024
  check "udaddy, both roles, -p and -t" roles "$HOST" -p 0x111 -t 0x20
  check "udaddy ends as the C tool does when nobody listens" ends_alike -s "$HOST"
}

outside() {
  build udaddy
  guest on_rxe
}

main "$@"
