name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [test, sanitize, portability, package-check]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # package-check clones the checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install nvcc, which compiles the CUDA kernels without a GPU
        if: matrix.target == 'test' || matrix.target == 'package-check'
        run: |
          pip install --target "$RUNNER_TEMP/cuda" 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'
          echo "CUDA_HOME=$RUNNER_TEMP/cuda/nvidia/cu13" >> "$GITHUB_ENV"
      - name: Install PyTorch's CPU build, since the default one is several GB
        if: matrix.target == 'test' || matrix.target == 'package-check'
        run: |
          make .venv/paddle
          .venv/bin/pip install "$(grep -o 'torch==[0-9.]*' pyproject.toml)" --index-url https://download.pytorch.org/whl/cpu
      - name: Install micromamba, which fetches an older nvcc
        if: matrix.target == 'package-check'
        uses: mamba-org/setup-micromamba@v2
      - name: Leave the thread sanitizer the address space that it needs
        if: matrix.target == 'sanitize'
        run: sudo sysctl vm.mmap_rnd_bits=28
      - run: make ${{ matrix.target }}
