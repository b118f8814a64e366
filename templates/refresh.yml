# Run it from the Actions tab on a branch: it measures on the runner, and commits the baselines to that branch.
name: compile-gate refresh
on:
  workflow_dispatch:
    inputs:
      select:
        description: A pattern of case ids. Leave it empty for all.
        default: ""

permissions: {}

concurrency:
  group: compile-gate-refresh-${{ github.ref }}

jobs:
  refresh:
    runs-on: self-hosted
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          persist-credentials: false
      - uses: org/compile-gate@v1 # zizmor: ignore[unpinned-uses]
        with:
          command: refresh
          select: ${{ inputs.select }}
          args: --prune
      - name: Commit the baselines
        env:
          TOKEN: ${{ github.token }}
        run: |
          git() { command git --git-dir "$PWD/.git" --work-tree "$PWD" "$@"; } # in a container, another user may own it
          git add --all baselines
          git diff --cached --quiet && exit
          git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --message 'Refresh the compile-gate baselines'
          # The empty settings drop the runner's own credentials.
          # shellcheck disable=SC2016 # the helper reads the token itself, so that it stands in no argument
          git -c "http.$GITHUB_SERVER_URL/.extraheader=" -c credential.helper= \
            -c credential.helper='!f() { echo username=x-access-token; echo "password=$TOKEN"; }; f' \
            push origin "HEAD:$GITHUB_REF"
