"""The blind steps as a regression test. docs/measurements.md has the score that they got first."""

import pytest

import harness
from tests.zoo.blind_steps import ENTRIES

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
_OTHER_DATA = "missed: every gradient of this step is right, and only other data would show the fault"
_HARMLESS_WRITE = "missed: the write changes no value in this step"
DISAGREEMENTS = {
    **dict.fromkeys(
        ["masked_mean_full_length", "scan_skips_first_decay", "dqn_huber_unsigned_tail", "lookup_overwrites"],
        _OTHER_DATA,
    ),
    **dict.fromkeys(["channel_scale_in_place", "flow_actnorm_reuses_input"], _HARMLESS_WRITE),
    "attention_lse_sign": "missed: an output that the step does not use gets no cotangent",
    "transpose_stale": "missed: its cache is stale only in a later step",
    "sparse_clicks": "unproved: sparse gradients are not judged",
}


def entries():
    for entry in ENTRIES:
        why = DISAGREEMENTS.get(entry.name)
        marks = [pytest.mark.xfail(reason=why, strict=True)] if why else []
        yield pytest.param(entry, id=entry.name, marks=marks)


@pytest.mark.parametrize("entry", list(entries()))
def test_the_verdict_is_the_label(entry):
    model, step = entry.build()
    try:
        with harness.audit(model) as audit:
            step()
        result = audit.result
    except harness.VerificationError as error:
        result = error.result
    assert result.status == ("failed" if entry.faulty else "passed"), result.message
