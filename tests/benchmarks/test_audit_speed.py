"""What an audit costs: one AdamW step of a 6-layer GPT-2 at 128 tokens, beside the same step without it."""

import json
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch

import harness
from tests.auditing.models import step
from tests.extras import require


def measure(audited):
    """The second step is timed, as the first makes the optimizer's state. The peak is the whole process's."""
    transformers = require("transformers")
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).train()
    tokens, optimizer = (
        torch.randint(model.config.vocab_size, (1, 128)),
        torch.optim.AdamW(model.parameters()),
    )

    def loss():
        return model(input_ids=tokens, labels=tokens).loss

    step(loss, optimizer)
    started, used = time.perf_counter(), time.process_time()
    with harness.audit(model) if audited else nullcontext():
        step(loss, optimizer)
    seconds, cpu = time.perf_counter() - started, time.process_time() - used
    # Unlike ru_maxrss, this peak is not inherited from the parent.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"seconds": seconds, "cpu_seconds": cpu, "peak_megabytes": peak / 1024}


def apart(kind):
    printed = subprocess.check_output([sys.executable, "-m", __name__, kind], cwd=Path(__file__).parents[2])
    return json.loads(printed.splitlines()[-1])


def test_an_audited_step_beside_a_plain_one(benchmark, note):
    require("transformers")
    plain, audited = apart("plain"), benchmark.pedantic(apart, ["audited"], rounds=1)
    ratios = {f"{name}_ratio": audited[name] / plain[name] for name in plain}
    note(**{f"plain_{name}": value for name, value in plain.items()}, **ratios)
    assert ratios["seconds_ratio"] <= 20 and ratios["peak_megabytes_ratio"] <= 3


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1] == "audited")))
