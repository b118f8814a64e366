# The tests that need a GPU. Pull requests do not start it, since a fork's code would run on the runner.
name: gpu
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions: {}

concurrency:
  group: gpu

jobs:
  test:
    runs-on: [self-hosted, gpu]
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          persist-credentials: false
      - run: make setup
      - name: Fail if there is no GPU, where the tests would only be skipped
        run: .venv/bin/compile-gate doctor --device cuda
      - run: .venv/bin/pytest -m cuda
