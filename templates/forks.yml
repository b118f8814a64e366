# Comments on pull requests from forks, whose own run may not. It must be on the default branch.
name: compile-gate comment
on: # zizmor: ignore[dangerous-triggers] it checks nothing out, and reads the artifact as data only
  workflow_run:
    workflows: [compile-gate]
    types: [completed]

permissions: {}

jobs:
  comment:
    if: >-
      github.event.workflow_run.event == 'pull_request' &&
      github.event.workflow_run.conclusion != 'cancelled' &&
      github.event.workflow_run.head_repository.full_name != github.repository
    runs-on: ubuntu-latest
    permissions:
      actions: read
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8 # zizmor: ignore[unpinned-uses]
        with:
          pattern: compile-gate.results.*
          path: ${{ runner.temp }}/results
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - uses: org/compile-gate@v1 # zizmor: ignore[unpinned-uses]
        continue-on-error: true # the verdict belongs to the fork's own run
        with:
          command: report
          paths: ${{ runner.temp }}/results
          upload: "false"
