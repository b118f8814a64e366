# Shows which probes the next release of torch would blind, before users meet it.
name: torch nightly
on:
  schedule:
    - cron: "43 4 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  doctor:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          persist-credentials: false
      - name: Install the nightly build for the CPU, and the gate
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --pre --index-url https://download.pytorch.org/whl/nightly/cpu torch
          .venv/bin/pip install .
      - run: .venv/bin/compile-gate doctor --device cpu
