from pathlib import Path

import pytest

from harness import Backend, Outcome, Result, UsageError
from harness.backends import known_issues
from harness.backends.known_issues import KnownIssues

FIXTURE = Path(__file__).parents[1] / "fixtures" / "known_issues_format_1.toml"
ENTRY = '[[issue]]\nop = "prod"\ncase = "*"\ndtype = "*"\ncheck = "*"\nreason = "nan for 6"\n'


class Versioned(Backend):
    known_issues = FIXTURE

    def __init__(self, version="2.13.0+cpu"):
        self.versions = lambda: {"torch": version}


def judged(case="one_zero", dtype="float16", device="cuda:1", version="2.13.0+cpu", **statuses):
    checks = {name: Outcome(status) for name, status in statuses.items()}
    status = "failed" if "failed" in statuses.values() else "passed"
    result = Result(case, "prod", case, dtype, "Mine", device, status, checks)
    known_issues.apply(KnownIssues(Versioned(version)).naming("prod", case, dtype, device), result)
    return result


def test_format_1_is_still_read():
    issues = known_issues.read(FIXTURE)
    assert [(each.op, each.crashes, each.intermittent) for each in issues] == [
        (("prod",), False, False),
        (("set_value",), True, False),
        (("scatter_*",), False, True),
    ]


def test_an_entry_excuses_only_what_it_names():
    assert judged(gradient="failed").status == "known"
    assert judged(gradient="failed", output="failed").status == "failed"
    for other in [{"case": "plain"}, {"dtype": "float32"}, {"device": "cpu"}, {"version": "2.15.0"}]:
        assert judged(gradient="failed", **other).status == "failed"


def test_an_entry_is_stale_only_if_its_check_ran_and_none_of_its_items_fails():
    assert judged(output="passed").stale is None
    fixed = judged(gradient="passed")
    known_issues.settle_stale([fixed])
    assert "entry 1" in fixed.stale
    known_issues.settle_stale([fixed, judged("two_zeros", gradient="failed")])
    assert fixed.stale is None


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[[issue", "not valid TOML"),
        ("format = 2", "has format 2"),
        ("[issue]\nop = 'prod'", r"must start with \[\[issue"),
        (ENTRY.replace("[issue]", "[issues]"), "did you mean 'issue'"),
        (ENTRY.replace("nan for 6", " "), "entry 1: it has no reason"),
        (ENTRY + ENTRY.replace('case = "*"', ""), "entry 2: it needs `case`"),
        (ENTRY.replace('dtype = "*"', 'dtype = "flaot32"'), "did you mean 'float32'"),
        (ENTRY + "crash = true", "did you mean 'crashes'"),
        (ENTRY + "versions = { torch = 'old' }", "must look like"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(tmp_path, text, complaint):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(UsageError, match=f"known.toml.*{complaint}"):
        known_issues.read(tmp_path / "known.toml")
