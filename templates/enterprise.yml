# For Enterprise Server, which has only version 3 of the upload.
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
    runs-on: self-hosted
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v4 # zizmor: ignore[unpinned-uses]
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: gate
        uses: org/compile-gate/no-upload@v1 # zizmor: ignore[unpinned-uses]
      - if: ${{ !cancelled() && steps.gate.outputs.artifact }}
        uses: actions/upload-artifact@v3.2.2-node20 # zizmor: ignore[unpinned-uses]
        with:
          name: ${{ steps.gate.outputs.artifact }}
          path: ${{ steps.gate.outputs.folder }}
