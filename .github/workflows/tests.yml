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
    name: ${{ matrix.session }}, Python ${{ matrix.python }}
    env:
      UV_PYTHON: ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session:
          - portable
          - xnnpack
          - xnnpack-int8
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
          - install
          - executorch(1.5.1)
        python: ["3.11"]
        include:
          - { session: executorch(1.6.0), python: "3.13" }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v6
      - name: Install the software Vulkan driver and actionlint
        if: startsWith(matrix.session, 'vgf') || matrix.session == 'lint'
        run: |
          prefix="$RUNNER_TEMP/programs"
          "$CONDA/bin/conda" create -qy -p "$prefix" --override-channels -c conda-forge \
            mesalib=26.2.3 libvulkan-loader actionlint=1.7.12
          echo "VK_DRIVER_FILES=$prefix/share/vulkan/icd.d/lvp_icd.x86_64.json" >> "$GITHUB_ENV"
          sudo ln -s "$prefix/bin/actionlint" /usr/local/bin/
      - run: uv run --only-group nox nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  # Only a Mac can load a Core ML program. There, lowerbench runs and times each one.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v6
      - run: uv run --only-group nox nox -s coreml-padfix coreml
      - name: Load and time the Core ML programs
        run: uv run --package lowerbench --extra coreml lowerbench run --target coreml -o lowerbench-out
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: coreml-report
          path: |
            lowerbench-out
            !lowerbench-out/**/*.pte
