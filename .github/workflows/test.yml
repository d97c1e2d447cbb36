name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # torch's CPU build, instead of gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: scripts/test.sh

  install:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/check_install.sh

  null-gpu:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.13.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # torch's CUDA build, which takes 5 GB.
      - run: pip install --no-cache-dir torch==${{ matrix.torch }} ".[hf,float8]"
      # Triton's interpreter needs an older NumPy.
      - run: pip install pytest pytest-timeout hypothesis "numpy<2.4" && python -m pytest tests/gpu_rules/test_scan_kernel.py
      # torchtitan 0.2.2 is measured on the torch of its time.
      - if: matrix.torch == '2.11.0'
        run: pip install --no-cache-dir torchtitan==0.2.2 && python -m scripts.null_gpu.check --jobs 4
      - if: matrix.torch != '2.11.0'
        run: pip install --no-cache-dir fla-core==0.6.2 && python -m scripts.null_gpu.check --jobs 4 --without beside
