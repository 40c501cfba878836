name: nox
description: Run one nox session, after installing the programs that it needs.
inputs:
  session:
    description: The session's name.
    required: true
runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v10.0.1
    - name: Install the software Vulkan driver and actionlint
      if: contains(inputs.session, 'vgf') || inputs.session == 'lint'
      shell: bash
      run: |
        prefix="$RUNNER_TEMP/programs"
        "$CONDA/bin/conda" create -qy -p "$prefix" --override-channels -c conda-forge \
          mesalib=26.2.3 libvulkan-loader actionlint=1.7.12
        echo "VK_DRIVER_FILES=$prefix/share/vulkan/icd.d/lvp_icd.x86_64.json" >> "$GITHUB_ENV"
        sudo ln -s "$prefix/bin/actionlint" /usr/local/bin/
    - name: Install the Arm emulator and cross compiler
      if: contains(inputs.session, 'arm64')
      shell: bash
      run: sudo apt-get update -q && sudo apt-get install -qy qemu-user g++-aarch64-linux-gnu
    - shell: bash
      run: uv run --only-group nox nox -s "$SESSION"
      env:
        SESSION: ${{ inputs.session }}
