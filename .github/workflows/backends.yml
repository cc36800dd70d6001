# The whole quick level of each built-in backend, which is too long for every change.
name: Built-in backends

on:
  schedule:
    - cron: "29 2 * * 6"
  workflow_dispatch:

permissions:
  contents: read

env:
  # These runners have no GPU, and the CUDA build of torch is several GB.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  quick:
    name: ${{ matrix.backend }} ${{ matrix.shard }}/${{ matrix.of }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: torch, shard: 1, of: 1 }
          - { backend: jax, extra: jax, shard: 1, of: 1 }
          - { backend: mlx, extra: mlx, shard: 1, of: 1 }
          - { backend: paddle, extra: paddle, shard: 1, of: 1 }
          - { backend: paddle-static, extra: paddle, shard: 1, of: 1 }
          - { backend: tinygrad, extra: tinygrad, shard: 1, of: 1 }
          - { backend: torch-compile, shard: 1, of: 2 }
          - { backend: torch-compile, shard: 2, of: 2 }
    env:
      BACKEND: ${{ matrix.backend }}
      PACKAGE: ${{ matrix.extra && format('.[{0}]', matrix.extra) || '.' }}
      SHARD: ${{ matrix.shard }}/${{ matrix.of }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -c constraints.txt -e "$PACKAGE"
      # Compiled code is not carried over from another run: it is for the CPU that built it, and runners differ.
      - run: harness run --backend "$BACKEND" --level quick --device cpu --shard "$SHARD" -n auto
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.backend }}-${{ matrix.shard }}
          path: reports/
          overwrite: true

  # It also fails if a shard is missing.
  report:
    needs: quick
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -c constraints.txt -e .
      - uses: actions/download-artifact@v6
        with:
          pattern: shard-*
          path: shards
      - run: harness report shards --out reports
      - name: Job summary
        if: ${{ !cancelled() && hashFiles('reports/summary.md') != '' }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: reports/
          overwrite: true
