name: Release train

on:
  schedule:
    - cron: "17 6 * * 2"
  workflow_dispatch:

permissions:
  contents: read

concurrency: release-train

jobs:
  tests:
    # Off until the repository is a trusted publisher of the packages: see docs/releasing.md.
    if: vars.RELEASE_TRAIN == 'on' && github.ref == 'refs/heads/main'
    uses: ./.github/workflows/tests.yml

  sweeps:
    needs: tests
    uses: ./.github/workflows/sweeps.yml

  release:
    needs: sweeps
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: pypi
    permissions:
      contents: write # the release commit and its tags
      id-token: write # trusted publishing
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: astral-sh/setup-uv@v10.0.1
      - uses: actions/download-artifact@v8
        with:
          pattern: passed-*
          path: .nox/passed
          merge-multiple: true
      - name: Cut
        run: |
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          uv run --only-group nox nox -s release
      # Push first: an upload cannot be taken back, and the push fails if main has moved.
      - name: Push
        run: git push --atomic --follow-tags origin HEAD:main
      - name: Publish
        run: >-
          uv run --only-group nox nox -s release --
          --publish-url "$PUBLISH_URL" --check-url "$CHECK_URL"
        env:
          PUBLISH_URL: ${{ vars.PUBLISH_URL }}
          CHECK_URL: ${{ vars.CHECK_URL }}
