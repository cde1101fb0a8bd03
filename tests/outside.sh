#!/usr/bin/env bash
# Uses rdmaloop as a stranger would. A module outside the checkout requires it from a git URL and runs the
# README's server, and an echo client from `go install` checks that. The URL leads to a snapshot of the working
# tree, the module cache is a temporary one, and all traffic stays on loopback.
source "$(dirname "$0")/interop/lib.sh"

publish() {
  export GIT_CONFIG_GLOBAL=$WORK/gitconfig GIT_CONFIG_NOSYSTEM=1 GIT_ALLOW_PROTOCOL=file
  git config --global "url.file://$WORK/repo.insteadOf" "https://$MODULE"
  git init -q --bare -b main "$WORK/repo"
  local git=(git --git-dir="$WORK/repo" --work-tree=. -c user.name=test -c user.email=test@example.com)
  "${git[@]}" add -A && "${git[@]}" commit -qm Snapshot && REVISION=$("${git[@]}" rev-parse HEAD)
}

# Prints the README's first Go block that is a whole program.
readme_program() {
  awk '/^```go$/ { inside = 1; block = ""; next }
       inside && /^```$/ { inside = 0; if (block ~ /(^|\n)package main\n/) { printf "%s", block; exit } }
       inside { block = block $0 "\n" }' README.md
}

build_server() {
  mkdir "$WORK/user"
  readme_program | sed 's/":7471"/"127.0.0.1:0"/' >"$WORK/user/main.go"
  cd "$WORK/user" || return
  grep -q '"127.0.0.1:0"' main.go || fail 'README.md has no whole program that listens on ":7471"' || return
  go mod init example.com/user && go get "$MODULE@$REVISION" "$MODULE/qpactor@$REVISION" && go build -o "$BIN/server" .
}

install_client() { cd "$WORK" && GOBIN=$BIN go install "$MODULE/examples/echo@$REVISION"; }

find_server() { [[ $(ss -Hltnp) =~ (127\.0\.0\.1:[0-9]+)[^$'\n']*pid=$SERVER, ]]; }

server_echoes() {
  [[ -x $BIN/server && -x $BIN/echo ]] || fail "they were not built" || return
  export RDMALOOP_PROVIDER=soft
  serve "$BIN/server"
  await find_server
  client "$BIN/echo" -dial "${BASH_REMATCH[1]}" -conns 3 -count 100 -size 20000 && says client "all correct"
}

outside() {
  MODULE=$(go list -m) && go mod download && publish || exit
  # The dependencies come from the usual cache, which is only read, and which go.sum has already vouched for.
  GOPROXY=file://$(go env GOMODCACHE)/cache/download
  export GOPROXY GOSUMDB=off GOPRIVATE=$MODULE GONOPROXY=$MODULE GOMODCACHE=$WORK/modules GOFLAGS=-modcacherw GOWORK=off
  LIMIT=300 check "a module outside the checkout builds the README's server" build_server
  LIMIT=300 check "go install builds examples/echo" install_client
  check "that server echoes to that client" server_echoes
}

main "$@"
