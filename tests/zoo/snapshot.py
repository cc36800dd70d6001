"""What `harness.check` says of each entry of the zoo and the blind sets: verdict, failing variant, excuses.

`python -m tests.zoo.snapshot [PART OF A NAME ...]` records it again. Explain each changed line in its commit.
A field that changes with the seed may change with the CPU too, so it is recorded as `*` and not held.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch

import harness
from tests.verdicts import unexplained
from tests.zoo import FAULTY, SOUND
from tests.zoo.blind import SETS

FILE = Path(__file__).with_suffix(".txt")
RECORDED = {name: fields for name, *fields in map(str.split, FILE.read_text().splitlines())}


def _check_blind(entry, seed=0):
    fn, reference, args, kwargs = entry.build()
    return harness.check(fn, *args, kwargs=kwargs, reference=reference, seed=seed)


CHECKS = {
    **{f"zoo/{entry.name}": entry.check for entry in FAULTY + SOUND},
    **{f"alone/{entry.name}": partial(entry.check, alone=True) for entry in FAULTY + SOUND if entry.alone},
    **{f"bfloat16/{entry.name}": partial(entry.check, torch.bfloat16) for entry in SOUND},
    **{f"{name}/{entry.name}": partial(_check_blind, entry) for name in SETS for entry in SETS[name]},
}


def result_of(name, seed=0):
    try:
        with unexplained(), warnings.catch_warnings(action="ignore"):
            return CHECKS[name](seed=seed)
    except harness.VerificationError as error:
        return error.result


def summary(result):
    sample = result.finding and result.finding.sample
    place = f"{sample.check}:{sample.variant}".rstrip(":") if sample else "-"
    excuses = {why.partition(":")[0] for check in result.checks.values() for why in check.excused.values()}
    return [result.status, place, ",".join(sorted(excuses)) or "-"]


def as_recorded(name):
    """The entry's result, which must be the one in the snapshot."""
    result = result_of(name)
    found = [held if held == "*" else field for field, held in zip(summary(result), RECORDED[name])]
    assert found == RECORDED[name], result.message
    return result


def record(parts):
    for name in CHECKS:
        if any(part in name for part in parts or [""]):
            first, second = (summary(result_of(name, seed)) for seed in (0, 1))
            RECORDED[name] = [first[0], *(a if a == b else "*" for a, b in zip(first[1:], second[1:]))]
    FILE.write_text("".join(f"{name} {' '.join(RECORDED[name])}\n" for name in CHECKS if name in RECORDED))


if __name__ == "__main__":
    record(sys.argv[1:])
