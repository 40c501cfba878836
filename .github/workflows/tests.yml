name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  UV_PYTHON: "3.11"

jobs:
  linux:
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session:
          - portable
          - xnnpack
          - xnnpack-int8
          - xnnpack-arm64
          - xnnpack-arm64-int8
          - coreml
          - tosa-fp
          - tosa-int
          - ethos-u55
          - ethos-u65
          - ethos-u85
          - vgf
          - vgf-int8
          - core-dimorder
          - coreml-padfix
          - arm-flip
          - lowerbench
          - train
          - lint
          - types
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
        with:
          session: ${{ matrix.session }}

  # Only a Mac can load a Core ML program. There, lowerbench runs and times each one.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v10.0.1
      - run: uv run --only-group nox nox -s coreml-padfix coreml
      - name: Load and time the Core ML programs
        run: uv run --package lowerbench --extra coreml lowerbench run --target coreml -o lowerbench-out
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: coreml-report
          path: |
            lowerbench-out
            !lowerbench-out/**/*.pte
