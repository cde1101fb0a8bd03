#!/usr/bin/env bash
# Keeps a link busy with long READs and WRITEs while the release, built from git, is at the passive end.
#
#   release-transfers.sh [soft|rxe|siw]...     (soft and rxe by default)
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/../.."

release=950e6fe
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git archive --prefix=release/ "$release" | tar -x -C "$work"
cp -r tests/promises/testdata/passive "$work/release/"
GOWORK=off go build -C "$work/release" -trimpath -o "$work/passive" ./passive
go test -c -o "$work/promises.test" ./tests/promises

(($#)) || set -- soft rxe
result=0
for driver; do
  case $driver in
    soft) runner=() ;;
    rxe) runner=(scripts/rdma-guest) ;;
    siw) runner=(scripts/rdma-guest --siw) ;;
    *) echo "usage: release-transfers.sh [soft|rxe|siw]..." >&2; exit 2 ;;
  esac
  echo "On $driver:"
  GUEST_TIMEOUT=${GUEST_TIMEOUT:-150} "${runner[@]}" "$work/promises.test" -release-peer "$work/passive" \
    -test.v -test.run '^TestTheRelease' -test.timeout 110s || result=1
done
exit "$result"
