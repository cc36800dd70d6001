# Copy this to .github/workflows/gradients.yml and set BACKEND.
# requirements.txt must install your kernels' dependencies and gradient-harness, by its git URL or a wheel.
name: Gradients

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  BACKEND: my_kernels.py:Mine

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt
      - name: Check
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        run: harness run --backend "$BACKEND" --device cpu --shard "$SHARD" -n 2
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: shard-cpu-${{ matrix.shard }}
          path: reports/
          overwrite: true

  # Runs once the repository variable GPU_RUNNER holds a runner's label. A fork's code is kept off that runner.
  gpu:
    if: ${{ vars.GPU_RUNNER != '' && !github.event.pull_request.head.repo.fork }}
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt
      - name: Check
        # With --device cuda, a runner that has lost its GPU is an error.
        run: harness run --backend "$BACKEND" --device cuda
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: shard-gpu
          path: reports/
          overwrite: true

  # Make this job the required check.
  report:
    needs: [cpu, gpu]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v6
        with:
          pattern: shard-*
          path: shards
      - name: Fetch the last green run on main
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: gradients-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gradients-
      - name: Merge and compare
        run: |
          options=(--out reports)
          if [ -f baseline/results.json ]; then options+=(--baseline baseline/results.json); fi
          harness report shards "${options[@]}"
      - name: Job summary
        if: ${{ !cancelled() && hashFiles('reports/summary.md') != '' }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep report.html, junit.xml and the saved failures
        uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: reports/
          overwrite: true
      - name: Fail if a job died before it wrote its results
        if: ${{ contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled') }}
        run: exit 1
      - name: Make this run the baseline
        run: mkdir -p baseline && cp reports/results.json baseline/
      - uses: actions/cache/save@v4
        if: ${{ github.ref == 'refs/heads/main' }}
        with:
          path: baseline
          key: gradients-${{ github.run_id }}-${{ github.run_attempt }}
