"""Made-up runs to render."""

import itertools
import random

from harness.model.dtypes import ALL_DTYPES
from harness.model.result import Outcome, Result
from harness.report.results_file import RunRecord

HOSTILE = (
    "</script><!--<script><img src=x onerror=\"document.title='hit'\">]]> &amp; ``` ` | [a](b) @someone "
    "{{ 7 * 7 }} [bold]\x00\x1b[31m\r\u202e\ud800 é😀"
)


def result(op="softmax", case="plain", status="passed", *, dtype="float32", margin=0.1, **fields):
    fields = {"backend": "Mine", "device": "cpu"} | fields
    id = "-".join([op, case, dtype, fields["backend"], fields["device"]])
    if status == "failed":
        fields.setdefault("message", f"{id}: the gradient to x is wrong\n  21 of 3093 elements")
    elif status != "passed":
        fields.setdefault("message", f"the reason for {status}")
    ran = status in ("passed", "failed")
    checks = {"gradient": Outcome(status, margin=margin, sensitivity=1e-6, blind_share=0.0)} if ran else {}
    return Result(id, op, case, dtype, status=status, checks=checks, **fields)


def record(*results, **fields):
    return RunRecord(fields.pop("environment", {"python": "3.11.7"}), list(results), **fields)


def hostile_record(text=HOSTILE):
    """`text` in every place that takes text."""
    names = {"dtype": text, "backend": text, "device": text, "message": f"{text}\n{text}\n```"}
    texts = dict.fromkeys(("saved", "replay", "hint", "group", "stale"), text)
    heatmap = {"subject": text, "shape": [text], "cells": [[0, 5.0]]}
    results = [
        result(text, f"{text}{index}", status, notes=[text], heatmap=heatmap, **names, **texts)
        for index, status in enumerate(["passed", "failed", "failed", "known", "inconclusive", "unsupported"])
    ]
    for each in results:
        each.checks[text] = Outcome(text, text, refused={text: text}, excused={text: text})
    symptoms = [{"check": text, "message": text}]
    results[1].vague_entries = [{"place": text, "entry": {text: text}, "symptoms": symptoms}]
    results += [result("__proto__", "constructor", dtype="toString")]
    return record(*results, environment={text: text}, not_run={text: text}, partial=True, gaps=[text])


def large_record(count, ops=230):
    """`count` results over `ops` ops and every dtype, about one in ten of them not a pass."""
    rng = random.Random(0)
    names = ["binary_cross_entropy_with_logits", *(f"op{index:03}" for index in range(1, ops))]
    statuses = {"passed": 900, "failed": 10, "crashed": 1, "known": 9, "inconclusive": 5, "unsupported": 75}
    items = ((op, f"case{case}", dtype) for case in itertools.count() for op in names for dtype in ALL_DTYPES)
    results = []
    for op, case, dtype in itertools.islice(items, count):
        [status] = rng.choices(list(statuses), list(statuses.values()))
        each = result(op, case, status, dtype=dtype, margin=rng.random() ** 6)
        if status == "passed":
            for check in ("output", "gradcheck", "forward-mode", "second-order", "layout", "state"):
                each.checks[check] = Outcome("passed", "", rng.random() ** 20, rng.random() * 1e-5, 0.0)
        elif status == "failed":
            cells = [[rng.uniform(2, 900) if column > 28 else 0.1 for column in range(32)] for _ in range(8)]
            each.heatmap = {"subject": "the gradient to x", "shape": [8, 1031], "cells": cells}
            each.group, each.replay = op, f"harness replay reports/failures/{op}/T_20270105_101500_3fa2.pt"
        results.append(each)
    return record(*results, not_run={"cuda": "torch finds no CUDA device"})


def partly_checked(*args, **fields):
    """A pass with one omission of each kind but an inconclusive check."""
    passed = result(*args, warnings=["the cache was not compared"], **fields)
    passed.checks["gradient"].allowances = ["ties"]
    passed.checks |= {
        "second-order": Outcome("unsupported", "there is no double backward"),
        "torch-gradcheck": Outcome("skipped", "it needs float64"),
        "layout": Outcome("passed", refused={"transposed (with x transposed)": "it needs contiguous input"}),
        "state": Outcome("passed", not_checked={"flags": "the reference is not repeatable"}),
        "values": Outcome("passed", excused={"zeros": "singular-point: the function has no value at 0"}),
    }
    return passed


def on_empty_tensors(*args, **fields):
    passed = result(*args, shapes_only=["output", "gradient"], **fields)
    passed.checks = {"output": Outcome("passed"), "gradient": Outcome("passed")}
    return passed
