version: "2"

run:
  timeout: 10m
  allow-parallel-runners: true

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/rdmaloop/rdmaloop]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocheckcompilerdirectives
    - gochecknoinits
    - gocritic
    - intrange
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - testifylint
    - unconvert
    - usestdlibvars
    - wastedassign

  exclusions:
    rules:
      # A deferred Close has nobody to report to.
      - { linters: [errcheck], source: '^\s*defer .*Close\(\)' }
      - { linters: [errcheck], text: 'fmt\.Fprint' }
      - { linters: [gocritic], text: exitAfterDefer, path: _test\.go }

  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    testifylint:
      disable: [require-error, float-compare]
    revive:
      rules:
        - name: blank-imports
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,testing.TB" }]
        - name: context-keys-type
        - name: dot-imports
        - name: error-naming
        - name: error-return
        - name: errorf
        - name: exported
        - name: increment-decrement
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: superfluous-else
        - name: time-naming
        - name: unexported-return
        - name: unreachable-code
        - name: var-declaration
        - name: var-naming
          arguments: [["QPS"]] # QPs is a plural here

    # The layers, from the bottom. Tests may import any of them.
    depguard:
      rules:
        interface:
          files: ["**/internal/provider/*.go", "**/internal/sys/*.go", "!$test"]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop, desc: this is the bottom layer }
        providers:
          list-mode: lax
          files: ["**/internal/provider/rdmacore/**", "**/internal/provider/soft/**", "!$test"]
          allow: [github.com/rdmaloop/rdmaloop/internal/]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop, desc: a provider imports no public package }
        verbs:
          list-mode: lax
          files: ["${config-path}/verbs/*.go", "!$test"]
          allow: [github.com/rdmaloop/rdmaloop/internal/]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop, desc: verbs is the lowest public package }
        below-reactor:
          files:
            - "${config-path}/verbs/*.go"
            - "${config-path}/cmevents/*.go"
            - "**/internal/provider/rdmacore/**"
            - "**/internal/provider/soft/**"
            - "**/internal/testenv/*.go"
            - "!$test"
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/internal/reactor, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/internal/queues, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/internal/actor, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/internal/bufpool, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/internal/wire, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/loop, desc: imports point down only }
        below-qpactor:
          files:
            - "${config-path}/cmevents/*.go"
            - "${config-path}/loop/*.go"
            - "${config-path}/internal/**"
            - "!**/internal/testenv/rig/**"
            - "!**/internal/fallback/**"
            - "!$test"
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/qpactor, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/mcast, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/rdmanet, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/rdmatest, desc: imports point down only }
        below-loop:
          files: ["**/internal/reactor/**", "**/internal/queues/**", "**/internal/actor/**", "**/internal/bufpool/**", "**/internal/wire/**", "!$test"]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/loop, desc: imports point down only }
        queues:
          files: ["**/internal/queues/**", "!$test"]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/internal/reactor, desc: the queues know only their Host }
        qpactor:
          files: ["${config-path}/qpactor/*.go", "!$test"]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/mcast, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/rdmanet, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/rdmatest, desc: imports point down only }
        mcast:
          files: ["${config-path}/mcast/*.go", "!$test"]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/rdmanet, desc: imports point down only }
            - { pkg: github.com/rdmaloop/rdmaloop/rdmatest, desc: imports point down only }
        provider-neutral:
          files:
            - "${config-path}/cmevents/*.go"
            - "${config-path}/loop/*.go"
            - "${config-path}/qpactor/*.go"
            - "${config-path}/mcast/*.go"
            - "${config-path}/rdmanet/*.go"
            - "**/internal/reactor/**"
            - "**/internal/queues/**"
            - "**/internal/actor/**"
            - "!$test"
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/internal/provider/soft, desc: "ask what the device can do, not which provider it is" }
            - { pkg: github.com/rdmaloop/rdmaloop/internal/provider/rdmacore, desc: "ask what the device can do, not which provider it is" }
        rpc:
          list-mode: lax
          files: ["${config-path}/rpc/*.go", "**/internal/fallback/*.go", "**/internal/iwarpprobe/*.go", "**/internal/netns/*.go", "**/internal/errs/*.go", "!$test"]
          # These are held to the same rule.
          allow:
            - github.com/rdmaloop/rdmaloop/internal/errs
            - github.com/rdmaloop/rdmaloop/internal/fallback
            - github.com/rdmaloop/rdmaloop/internal/fifo
            - github.com/rdmaloop/rdmaloop/internal/netns
            - github.com/rdmaloop/rdmaloop/internal/window
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/internal, desc: rpc proves that the public API is enough }
        programs:
          files: ["${config-path}/examples/**", "${config-path}/cmd/**", "!**/examples/internal/**", "!$test"]
          deny:
            - { pkg: github.com/rdmaloop/rdmaloop/internal, desc: programs use the public API alone }
