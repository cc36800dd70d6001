name: Lowest torch

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      # These runners have no GPU, and the CUDA build of torch is several GB.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Pin the lowest torch that pyproject.toml declares
        run: grep -o 'torch>=[0-9.]*' pyproject.toml | sed 's/>=/==/' | grep . > constraints.txt
      - run: make test ARGS="tests/judge tests/engine tests/frontends tests/auditing tests/devices"
      - run: make test-slow ARGS="tests/devices/test_torch_private.py tests/auditing"
