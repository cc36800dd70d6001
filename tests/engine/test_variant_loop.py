"""The loop over variants and their excuses, with variants whose outcomes are given."""

from dataclasses import replace

import numpy as np
import pytest

from harness.adapters.tasks import new_task
from harness.backends.torch import TorchBackend
from harness.engine.variant_loop import VariantLoop
from harness.judge import verdicts
from harness.model.allowances import SHORT_ROWS, withheld
from harness.model.call import Call
from harness.model.finding import Mismatch
from harness.model.result import Outcome
from harness.model.settings import Settings
from harness.oracles.protocol import Oracle
from harness.variants import excuses
from harness.variants.variant import LeftOut, Trial, Variant, always

CALL = Call("op", (), {}, [np.ones(2)], ("x",), ())


def giving(name, value, **parts):
    """A variant on which the function gives `value`, where 1 +- 0.1 is right."""

    def judge(task, sample):
        if isinstance(value, str):
            return Outcome(value, "why")
        tensors = np.array([[value], [1.0], [0.1]])
        return verdicts.wrong_values(
            sample, [Mismatch("output", 0, "the output", *tensors, np.array([True]))]
        )

    return Variant(name, lambda _: [Trial(CALL, "a"), Trial(CALL, "b")], judge=judge, **parts)


def outcome_of(*variants, skip=(), **changes):
    task = replace(new_task(CALL, TorchBackend(), None, Oracle(), Settings(skip=frozenset(skip))), **changes)
    loop = VariantLoop(task, "values")
    for variant in filter(loop.wants, variants):
        loop.run(variant, variant.make(None))
    return loop.outcome()


@pytest.mark.parametrize("status", ["skipped", "unsupported"])
def test_what_gave_no_verdict_is_listed_and_is_no_pass(status):
    outcome = outcome_of(giving("first", status))
    assert outcome.status == status and [*outcome.refused, *outcome.not_checked] == ["first (a)", "first (b)"]
    assert outcome_of(giving("first", status), giving("second", "passed")).status == "passed"


def test_the_first_failure_is_reported_and_the_waiver_names_all():
    outcome = outcome_of(giving("first", 2.0), giving("fine", "passed"), giving("second", 3.0))
    assert (outcome.headline, outcome.finding.waiver) == ("the output is wrong a", ("first", "second"))
    assert outcome_of(*(giving(name, 2.0) for name in "abcde")).finding.waiver == ("values",)


def test_a_waived_a_late_and_an_unmade_variant_are_listed():
    unmade = Variant("unmade", lambda _: [LeftOut("unmade (axis 0)", "it would be too large")])
    assert outcome_of(giving("first", 2.0), unmade, skip=["first"]).not_checked == {
        "first": "it is waived",
        "unmade (axis 0)": "it would be too large",
    }
    assert outcome_of(giving("first", 2.0), deadline=0.0).message == "the budget is spent"


@pytest.mark.parametrize(
    ("value", "outside", "status"),
    [(np.nan, True, "skipped"), (2.0, True, "failed"), (np.nan, False, "failed")],
)
def test_only_outside_the_contract_is_nan_a_refusal_and_a_wrong_number_never(value, outside, status):
    outcome = outcome_of(giving("first", value, **({"is_outside": always} if outside else {})))
    assert (outcome.status, bool(outcome.excused)) == (status, status == "skipped")


def test_an_excuse_has_a_limit_shows_in_the_result_and_can_be_withheld():
    near, far = (giving("first", value, excuses=[excuses.SHORT_ROWS]) for value in (1.3, 1.5))
    outcome = outcome_of(near)
    assert (outcome.status, outcome.allowances, len(outcome.excused)) == ("skipped", [SHORT_ROWS.name], 2)
    assert outcome_of(far).status == "failed"
    with withheld(SHORT_ROWS.name):
        assert outcome_of(near).status == "failed"
