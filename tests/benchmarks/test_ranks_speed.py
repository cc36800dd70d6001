"""What a check across ranks costs once they are up, beside a check of the single-device form."""

from functools import partial

import psutil
import pytest

import harness
from tests.benchmarks.test_check_speed import fastest
from tests.ranks.layers import LAYERS


def processor_seconds(work):
    """Of this process, and of all that it has started."""

    def spent():
        return [sum(process.cpu_times()[:2]) for process in processes]

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = spent()
    work()
    own, *others = (end - start for start, end in zip(before, spent()))
    return {"caller_cpu_s": own, "ranks_cpu_s": sum(others)}


@pytest.mark.parametrize("size", [2, 4])
def test_a_small_parallel_mlp(benchmark, note, size):
    layer = LAYERS["mlp"]
    benchmark.pedantic(layer.check, (size,), rounds=3, warmup_rounds=1)
    alone = fastest(
        lambda: harness.check(partial(layer.reference), *layer.example(), reference=layer.reference), 3
    )
    note(seconds=benchmark.stats.stats.min, times_one_device=benchmark.stats.stats.min / alone)
    note(**processor_seconds(partial(layer.check, size)))
