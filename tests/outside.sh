#!/usr/bin/env bash
# Uses rdmaloop as a stranger would, with the manual's own commands. The module's URL leads to a copy of the
# history with the working tree on top, the module cache is a temporary one, and all traffic stays on loopback.
source "$(dirname "$0")/interop/lib.sh"

publish() {
  local git=(git --git-dir="$WORK/repo" --work-tree=. -c user.name=test -c user.email=test@example.com)
  git init -q --bare -b main "$WORK/repo" && git push -q "$WORK/repo" HEAD:refs/heads/main || return
  export GIT_CONFIG_GLOBAL=$WORK/gitconfig GIT_CONFIG_NOSYSTEM=1 GIT_ALLOW_PROTOCOL=file
  git config --global "url.file://$WORK/repo.insteadOf" "https://$MODULE"
  "${git[@]}" add -A && "${git[@]}" commit -q --allow-empty -m Snapshot
}

# Prints the README's first Go block that is a whole program.
readme_program() {
  awk '/^```go$/ { inside = 1; block = ""; next }
       inside && /^```$/ { inside = 0; if (block ~ /(^|\n)package main\n/) { printf "%s", block; exit } }
       inside { block = block $0 "\n" }' README.md
}

# commands PAGE START: prints the page's commands that begin so, from code blocks and from running text.
commands() { grep -ohE "$2[^\`#]*" "$1" || fail "$1 has no command that begins with: $2"; }

run_each() {
  local line
  while read -r line; do echo "+ $line" && $line </dev/null || return; done <<<"$1"
}

new_module() { mkdir "$WORK/$1" && cd "$WORK/$1" && go mod init "example.com/$1"; }

# Only the first `go get` counts, since it is all that a reader has run when they come to the program.
build_server() {
  local get program
  get=$(commands README.md "go get ") && program=$(readme_program) && new_module user || return
  [[ $program == *'":7471"'* ]] || fail 'README.md has no whole program that listens on ":7471"' || return
  echo "${program/\":7471\"/\"$ADDRESS\"}" >main.go
  run_each "${get%%$'\n'*}" && go build -o "$BIN/server" .
}

# as_in_checkout COMMAND...: runs it with the usual module cache, whose builds are at hand.
as_in_checkout() { GOMODCACHE=$USUAL_CACHE "$@"; }

readme_examples_run() {
  local lines
  lines=$(commands README.md 'go run \./examples/echo') || return
  [[ $lines == *'-dial 127.0.0.1:7471'* ]] || fail "README.md does not say how to try its server" || return
  serve "$BIN/server"
  await_listener 7471 && as_in_checkout client run_each "${lines//127.0.0.1:7471/$ADDRESS}" && says client "server    $ADDRESS"
}

install_command() {
  local lines
  lines=$(commands docs/getting-started.md "go install ") && cd "$WORK" || return
  GOBIN=$BIN run_each "$lines" && client "$BIN/rdmaloop" doctor
}

# Here the replace line in its go.mod has no effect, so it gets the core that it requires.
build_prometheus() {
  new_module metrics && go get "$MODULE/contrib/prometheus" || return
  go list -m "$MODULE" && go build "$MODULE/contrib/prometheus" || fail "if it needs a newer core, run scripts/pin-core"
}

outside() {
  MODULE=$(go list -m) && go mod download && go mod download -C contrib/prometheus && publish || exit
  # An address of its own keeps this run's port apart from any other's.
  ADDRESS=127.$((RANDOM % 250 + 1)).$((RANDOM % 256)).1:7471
  # The dependencies come from the usual cache, which is only read, and which go.sum has already vouched for.
  USUAL_CACHE=$(go env GOMODCACHE)
  export GOPROXY=file://$USUAL_CACHE/cache/download GOSUMDB=off GOPRIVATE=$MODULE GONOPROXY=$MODULE
  export GOMODCACHE=$WORK/modules GOFLAGS="-modcacherw -buildvcs=false" GOWORK=off RDMALOOP_PROVIDER=soft
  LIMIT=300
  check "the README's go get builds the README's server" build_server
  check "the README's commands run, and that server echoes" readme_examples_run
  check "the manual's go install gives the command" install_command
  check "contrib/prometheus builds with the core that it pins" build_prometheus
}

main "$@"
