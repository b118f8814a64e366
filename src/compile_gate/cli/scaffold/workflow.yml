name: compile-gate
on:
  pull_request:
  merge_group:

permissions: {}

concurrency:
  group: compile-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: self-hosted # a runner whose Python has your torch and your project's packages
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          fetch-depth: 2 # with the base commit
          persist-credentials: false
      - uses: org/compile-gate@v1 # zizmor: ignore[unpinned-uses]
