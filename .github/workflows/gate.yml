name: compile-gate
on:
  pull_request:

permissions: {}

concurrency:
  group: compile-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  examples:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          fetch-depth: 2
          persist-credentials: false
      - run: make setup
      - uses: ./ # zizmor: ignore[self-repository] the action under test is the one that was checked out
        with:
          python: .venv/bin/python
          device: cpu
          against: base # hosted runners differ from run to run, so stored times would not compare
