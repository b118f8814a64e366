# Pushing a tag such as v1.2.3 tests it and moves v1 there.
name: release
on:
  push:
    tags: ["v1.[0-9]+.[0-9]+"]

permissions: {}

jobs:
  test:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7 # zizmor: ignore[unpinned-uses]
        with:
          persist-credentials: false
      - run: make test-all
      - name: The tag names the package's version
        run: test "$(.venv/bin/compile-gate --version)" = "compile-gate ${GITHUB_REF_NAME#v}"

  release:
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
      - name: Move v1
        run: |
          gh api --method PATCH "repos/$GH_REPO/git/refs/tags/v1" -f sha="$GITHUB_SHA" -F force=true ||
            gh api "repos/$GH_REPO/git/refs" -f ref=refs/tags/v1 -f sha="$GITHUB_SHA"
