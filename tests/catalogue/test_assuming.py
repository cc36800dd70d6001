"""A case may say which of its variants are fair."""

import pytest

from harness import Case, UsageError, cases, engine, normal, reference
from harness.backends.loading import load_backend
from harness.model.settings import Settings

DEFAULT_EPS = Case(normal(4, 8, std=30), normalized_shape=(8,))


@pytest.mark.parametrize(
    "case, status",
    [(DEFAULT_EPS, "failed"), (DEFAULT_EPS.assuming(lambda x, **_: (abs(x).max(-1) > 1).all()), "passed")],
)
def test_only_the_variants_that_satisfy_it_are_judged(case, status):
    case_set, settings = cases(reference.rms_norm, mine=case), Settings(("values",))
    result = engine.run(engine.case_task(case_set, "mine", "float32", load_backend("torch"), "cpu", settings))
    assert result.status == status
    assert status == "failed" or "assume" in str(result)


@pytest.mark.parametrize(
    "predicate, message",
    [(lambda x, **_: x.ndim == 3, "does not satisfy"), (lambda y: True, "fails on the case: TypeError")],
)
def test_one_that_would_leave_out_every_variant_is_an_error(predicate, message):
    case_set = cases(reference.rms_norm, mine=DEFAULT_EPS.assuming(predicate))
    with pytest.raises(UsageError, match=message):
        engine.case_task(case_set, "mine", "float32", load_backend("torch"), "cpu")
