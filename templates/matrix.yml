name: compile-gate
on:
  pull_request:
  merge_group:

permissions: {}

concurrency:
  group: compile-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  measure:
    strategy:
      fail-fast: false
      matrix:
        runner: [h100, a100] # your runners' labels
        shard: [1, 2]
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: org/compile-gate@v1 # zizmor: ignore[unpinned-uses]
        with:
          device: cuda
          shard: ${{ matrix.shard }}/2

  gate:
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest # no GPU, and no torch
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8 # zizmor: ignore[unpinned-uses]
        with:
          pattern: compile-gate.results.*
          path: results
      - uses: org/compile-gate@v1 # zizmor: ignore[unpinned-uses]
        with:
          command: report
          paths: results
      - name: Fail if a whole runner left no results
        if: needs.measure.result != 'success'
        run: exit 1
