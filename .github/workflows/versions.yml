# The oldest torch that the gate supports, and the newest that there is.
name: torch versions
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions: {}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.9.*", "torch"]
    runs-on: ubuntu-latest
    permissions:
      contents: read
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          persist-credentials: false
      - name: Install its build for the CPU
        run: python3 -m venv .venv && .venv/bin/pip install --index-url https://download.pytorch.org/whl/cpu "$TORCH"
      - run: make test-all PYTEST_FLAGS=--fresh-servers
