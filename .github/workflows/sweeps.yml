name: Sweeps

on:
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

env:
  UV_PYTHON: "3.11"

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v10.0.1
      - id: list
        run: |
          sessions=$(uv run --only-group nox nox --list --json -t sweeps | jq -c 'map(.session)')
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  sweep:
    needs: list
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.list.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
        with:
          session: ${{ matrix.session }}
      - uses: actions/upload-artifact@v7
        with:
          name: passed-${{ strategy.job-index }}
          path: .nox/passed
          include-hidden-files: true

  oldest-executorch-on-newest-python:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      UV_PYTHON: "3.13"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
        with:
          session: executorch(1.5.1)
