#!/usr/bin/env bash
# Counts the locks that rdmaloop takes for each round trip of rows of part C, at both ends together.
#
#   locks.sh ROW...
#
# Go does not count locks, so this builds the benchmark with coverage counters, and adds up those of the lines that lock.
set -euo pipefail
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
module=$(go list -C .. -m)
go build -cover -covermode=atomic -coverpkg="$module/..." -o "$work/bench" .

for row; do
  mkdir "$work/$row"
  GOCOVERDIR=$work/$row "$work/bench" -parts c -rows "$row" -turns 1 -quiet >/dev/null
  go tool covdata textfmt -i "$work/$row" -o "$work/profile"
  # A line of the profile is FILE:LINE.COLUMN,LINE.COLUMN STATEMENTS COUNT.
  # A round trip is two messages that qpactor has received.
  sed "1d; s#^$module/#../#" "$work/profile" | awk -F'[:., ]' -v row="$row" '
    $NF > 0 {
      file = substr($0, 1, index($0, ":") - 1)
      if (!(file in loaded)) for (n = 1; (getline text < file) > 0; loaded[file] = n++) source[file, n] = text
      first = $(NF - 5); last = $(NF - 3)
      for (n = first; n <= last; n++) {
        text = substr(source[file, n], 1, n == last ? $(NF - 2) - 1 : 1000)
        if (n == first) text = substr(text, $(NF - 4))
        if (text ~ /c\.in\.messages\+\+/) messages += $NF
        if (text ~ /\.(R|Try)?Lock\(\)/ && file !~ /^\.\.\/bench\//) locks[file ~ /internal\/provider/ ? "provider" : "core"] += $NF
      }
    }
    END { printf "%s: %.1f locks in the core, %.1f in the provider\n", row, 2 * locks["core"] / messages, 2 * locks["provider"] / messages }'
done
