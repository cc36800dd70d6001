"""What `compare` costs: AdamW steps of a GPT-2 at 128 tokens, with fused against plain attention."""

import json
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import torch

import harness
from tests.extras import require


def measure(compared, layers, steps):
    """Building the model is not counted. The peak is the whole process's."""
    transformers, building = require("transformers"), []

    def train(attention):
        started = time.process_time()
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(n_layer=layers, attn_implementation=attention, **no_dropout)
        model = transformers.GPT2LMHeadModel(config).train()
        optimizer = torch.optim.AdamW(model.parameters())
        building.append(time.process_time() - started)
        for tokens in torch.randint(config.vocab_size, (steps, 1, 128)):
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    compare, started = harness.compare, time.process_time()
    if compared:
        compare(partial(train, "sdpa"), partial(train, "eager"), steps)
    else:
        train("eager")
    seconds = (time.process_time() - started - sum(building)) / steps
    # Unlike ru_maxrss, this peak is not inherited from the parent.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"cpu_seconds": seconds, "peak_megabytes": peak / 1024}


@cache
def apart(compared, layers=6, steps=3):
    require("transformers")
    command = [sys.executable, "-m", __name__, *map(str, (int(compared), layers, steps))]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]).splitlines()[-1])


def ratios(first, second):
    return {f"{name}_ratio": first[name] / second[name] for name in first}


def test_a_compared_step_beside_a_plain_one(benchmark, note):
    found = ratios(benchmark.pedantic(apart, [True], rounds=1), plain := apart(False))
    note(**{f"plain_{name}": value for name, value in plain.items()}, **found)
    assert found["cpu_seconds_ratio"] <= 15 and found["peak_megabytes_ratio"] <= 4


def test_the_cost_grows_as_the_plain_steps_does_with_the_model(benchmark, note):
    large = ratios(benchmark.pedantic(apart, [True, 12], rounds=1), apart(False, 12))
    note(**large)
    assert all(ratio <= 1.25 * ratios(apart(True), apart(False))[name] for name, ratio in large.items())


def test_memory_does_not_grow_with_the_steps(benchmark, note):
    found = ratios(benchmark.pedantic(apart, [True, 6, 6], rounds=1), apart(True))
    note(**found)
    assert found["peak_megabytes_ratio"] <= 1.1


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
