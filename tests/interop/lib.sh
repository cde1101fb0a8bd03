# shellcheck shell=bash
# This file holds what the interoperability scripts share. Source it; it runs nothing by itself.
#
# A script has a part outside the guest and parts inside, which are functions of the same file:
#
#   source "$(dirname "$0")/lib.sh"
#   ping_pair() {
#     serve rping -s -C 1 && await_listener 7174 && client "$BIN/rping" -c -a "$HOST" -C 1 && served
#   }
#   on_rxe()    { check "our client, C server" ping_pair; }
#   outside()   { build rping; guest on_rxe; }
#   main "$@"
#
# $BIN is the folder of the built programs. $WORK is a folder that the host and the guests share.
#
# Settings:
#
#   ONLY       a regular expression that picks checks by name
#   VERBOSE=1  shows the output of the checks that pass, too
set -uo pipefail

SCRIPT=$(realpath "$0")
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
export PATH=$PATH:/usr/local/go/bin:/usr/sbin:/sbin
HOST=${RDMA_GUEST_ADDR:-127.0.0.1}
# shellcheck disable=SC2034 # The scripts that source this file use it.
HOST6=fd00::${HOST##*.}
LIMIT=30

# main "$@": runs outside(), and prints the closing line. In a guest it runs the function that
# guest() named.
main() {
  if [[ ${1:-} == --inside ]]; then
    WORK=$GUEST_SHARE BIN=/tmp/bin ONLY=$3 VERBOSE=$4
    # A program in a shared folder would be read from the host again each time that it starts.
    cp -r "$WORK/bin" "$BIN" || exit
    "$2"
    exit 0
  fi
  WORK=$(mktemp -d)
  BIN=$WORK/bin
  trap 'rm -rf "$WORK"' EXIT
  mkdir "$BIN" "$WORK/results" && touch "$WORK/results/none"
  outside
  local passed failed
  passed=$(cat "$WORK"/results/* | grep -c '^ok')
  failed=$(cat "$WORK"/results/* | grep -c '^FAIL')
  echo "$passed passed, $failed failed"
  ((passed > 0 && failed == 0))
}

# build EXAMPLE...: builds examples into $BIN.
build() { go build -ldflags=-w -o "$BIN/" "${@/#/./examples/}" || exit; }

# guest [--siw] [--peer FUNCTION] FUNCTION: runs a function of the script in a guest. With --peer it
# runs another function in a second guest.
guest() {
  local options=() inside=(bash "$SCRIPT" --inside) settings=("${ONLY:-}" "${VERBOSE:-}")
  while [[ $1 == --* ]]; do
    case $1 in
      --peer) options+=(--peer "$(printf '%q ' "${inside[@]}" "$2" "${settings[@]}")"); shift 2 ;;
      *) options+=("$1"); shift ;;
    esac
  done
  GUEST_SHARE=$WORK GUEST_TIMEOUT=${GUEST_TIMEOUT:-150} \
    scripts/rdma-guest "${options[@]}" "${inside[@]}" "$1" "${settings[@]}" ||
    record FAIL "the guest for $1 did not run to its end"
}

# record VERDICT TEXT: prints a result, and keeps it for the closing line.
record() { printf '%-5s %s\n' "$1" "$2" | tee -a "$WORK/results/$HOST"; }

# check NAME COMMAND...: runs one named check, which passes if COMMAND succeeds. COMMAND gets an
# empty folder, $OUT, whose files are shown if it fails. COMMAND and all that it started are ended
# after $LIMIT seconds. Write `LIMIT=60 check ...` to give it longer.
#
# siw's handshake has races that the C tools do not make up for (see docs/drivers.md). So a check that
# fails is repeated once if, and only if, one of them was seen, and named in $OUT/siw-race.
check() {
  local name=$1 start=$SECONDS verdict=ok file
  shift
  [[ $name =~ ${ONLY:-.} ]] || return 0
  attempt "$@" || verdict=FAIL
  if [[ $verdict == FAIL && -e $OUT/siw-race ]]; then
    echo "      $name: repeated, because $(<"$OUT/siw-race")"
    rm -rf "$OUT"
    attempt "$@" && verdict=ok
  fi
  record $verdict "$name ($((SECONDS - start)) s)"
  if [[ $verdict == FAIL || -n ${VERBOSE:-} ]]; then
    for file in "$OUT"/*; do tail -n 25 "$file" | cut -c-300 | sed "s|^|      ${file##*/}: |"; done
  fi
  rm -rf "$OUT"
}

# attempt COMMAND...: runs a check's COMMAND once, with a new $OUT. It fails if COMMAND fails or runs
# out of time.
attempt() {
  local status=0 job timer first
  OUT=$(mktemp -d)
  set -m # Job control gives each job a process group of its own, so that all of it can be ended.
  (set +m; "$@") </dev/null >"$OUT/check" 2>&1 &
  job=$!
  (set +m; watch_siw & sleep "$LIMIT") >/dev/null 2>&1 &
  timer=$!
  set +m
  wait -n -p first "$job" "$timer" || status=1
  [[ $first == "$job" ]] || { status=1; echo "not finished after $LIMIT s" >>"$OUT/check"; }
  { kill -KILL -- "-$job" "-$timer"; wait "$job" "$timer"; } 2>/dev/null
  return $status
}

# watch_siw: writes $OUT/siw-race once a socket that belongs to no process has held the same unread
# bytes for two seconds. Such a socket is siw's, which otherwise reads bytes as they arrive.
watch_siw() {
  [[ -d /sys/class/infiniband/siw0 ]] || return 0
  local before='' now
  while sleep 2; do
    now=$(ss -Htnp state established | awk '$1 > 0 && !/users:/')
    [[ -n $now && $now == "$before" ]] && break
    before=$now
  done
  echo "siw left bytes unread: $now" >"$OUT/siw-race"
}

# fail TEXT: prints TEXT and returns 1, as in `COMMAND || fail "why" || return`.
fail() { echo "$*" >&2; return 1; }

# serve COMMAND...: starts a server, with its output in $OUT/server and $OUT/server.err, and its
# process id in $SERVER.
serve() {
  "$@" >"$OUT/server" 2>"$OUT/server.err" &
  SERVER=$!
}

# served: waits for that server, which must exit with status 0.
served() { wait "$SERVER" || fail "the server exited with status $?"; }

# client COMMAND...: runs a client, with its output in $OUT/client and $OUT/client.err. It must exit
# with status 0.
client() { "$@" >"$OUT/client" 2>"$OUT/client.err" || fail "the client exited with status $?"; }

# await COMMAND...: repeats COMMAND until it succeeds. The check's time limit bounds that.
await() { until "$@"; do sleep 0.05; done; }

# await_listener PORT: waits until the server listens on PORT, and fails if it ends first.
await_listener() {
  until listening "$1"; do
    [[ -z ${SERVER:-} ]] || kill -0 "$SERVER" 2>/dev/null || fail "the server ended before it listened" || return
    sleep 0.05
  done
}

# listening PORT: succeeds if anything listens on PORT, either in the kernel's connection manager
# or, as the embedded provider does, on TCP.
listening() {
  [[ $(rdma resource show cm_id 2>/dev/null) =~ state\ LISTEN[^$'\n']*:$1\  ||
    -n $(ss -Hltn "sport = :$1" 2>/dev/null) ]]
}

# says FILE TEXT: $OUT/FILE must contain TEXT.
says() { grep -qF -- "$2" "$OUT/$1" || fail "$1 does not say: $2"; }
