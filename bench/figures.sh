#!/usr/bin/env bash
# Measures the tables of docs/performance.md, and writes them into that page. Run it as root, on an idle machine.
#
#   figures.sh [null] [embedded] [kernel]     all three by default
#
# A table is left as it was if any of its rows fails.
set -euo pipefail
cd "$(dirname "$0")"
page=../docs/performance.md
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
go build -o "$work/bench" .

(($#)) || set -- null embedded kernel
for table; do
  case $table in
    null) flags='-parts a -turns 7 -time 200ms' ;;
    embedded) flags='-parts c,bulk,rpc -turns 5 -time 400ms' ;;
    kernel) flags='-parts b,d,bulk-kernel,rpc-kernel,scale -turns 3 -time 1s' ;;
    *) echo "figures.sh: there is no table $table; choose from null, embedded and kernel" >&2 && exit 2 ;;
  esac
  # shellcheck disable=SC2086 # several flags
  "$work/bench" $flags >"$work/output"
  [[ $table != kernel ]] || RDMALOOP_BENCH_TURNS=3 ./nvmet.sh >>"$work/output"
  steal=$(sed -n 's/.*Steal time: \([0-9.]*\).*/\1/p' "$work/output" | sort -n | tail -n 1)
  {
    sed "/^<!-- $table -->$/q" "$page"
    grep -m 1 -A 1 '^| Row ' "$work/output"
    grep '^| `' "$work/output"
    printf '\nThe command was `go run . %s`. Steal time was at most %s %%.\n' "$flags" "$steal"
    sed -n "/^<!-- end of $table -->$/,\$p" "$page"
  } >"$work/page"
  cp "$work/page" "$page"
done
