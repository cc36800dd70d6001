import pytest

from harness.model.result import Outcome
from harness.report.comparison import compare
from tests.report.records import record, result


def run_with(status):
    return record(*([result(status=status)] if status else []))


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ("passed", "failed", ["newly failing"]),
        ("passed", "crashed", ["newly failing"]),
        ("passed", "known", ["newly failing"]),
        (None, "failed", ["newly failing"]),
        ("failed", "passed", ["newly passing"]),
        ("known", "passed", ["newly passing"]),
        ("unsupported", "passed", ["newly passing"]),
        ("passed", None, ["no longer run"]),
        ("passed", "unsupported", ["no longer run"]),
        ("failed", "skipped", ["no longer run"]),
        ("passed", "inconclusive", ["newly inconclusive"]),
        ("passed", "passed", []),
        ("failed", "crashed", []),
        ("failed", "known", []),
        ("unsupported", None, []),
        (None, "passed", []),
    ],
)
def test_change_of_status(before, after, kinds):
    assert list(compare(run_with(after), run_with(before))) == kinds


@pytest.mark.parametrize(
    ("before", "after", "closer"),
    [(0.0, 0.3, True), (0.02, 0.9, True), (0.5, 0.95, True), (1e-4, 0.1, False), (0.6, 0.8, False)],
)
def test_much_closer_to_the_bound(before, after, closer):
    changes = compare(record(result(margin=after)), record(result(margin=before)))
    assert list(changes) == ["much closer to the bound"] * closer


def test_margins_are_compared_check_by_check():
    old, new = result(margin=0.01), result(margin=0.6)
    old.checks["output"] = new.checks["output"] = Outcome("passed", margin=0.8)
    [change] = compare(record(new), record(old))["much closer to the bound"]
    assert (change.before, change.after) == ("gradient at 1% of its bound", "60%")


@pytest.mark.parametrize("scope", [{"shard": (1, 2)}, {"partial": True}])
def test_a_part_of_a_run_is_expected_to_lack_items(scope):
    assert compare(record(result(), **scope), record(result(), result("relu"))) == {}
