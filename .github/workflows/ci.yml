# Runs the linters and the tests that need no RDMA device. The steps roce, siw and interop boot an emulated guest,
# which is slow, so they run only when somebody starts the workflow by hand.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.steps }}
    runs-on: ubuntu-latest
    # .ci/run needs root on Debian 12 with Go and gcc, which is what this image provides. The container may not
    # create network namespaces, so the tests that need one are skipped.
    container: golang:1.26-bookworm
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        steps: >-
          ${{ github.event_name == 'workflow_dispatch'
            && fromJSON('["static", "test nocgo modules outside", "race", "roce", "siw", "interop"]')
            || fromJSON('["static", "test nocgo modules outside", "race"]') }}
    steps:
      - uses: actions/checkout@v4
        with:
          # The compatibility checks take the released source from the history.
          fetch-depth: 0
          persist-credentials: false
      - name: Let git use a checkout that another user owns
        run: git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run ${{ matrix.steps }}
