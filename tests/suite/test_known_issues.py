import tomllib
from pathlib import Path

import pytest

from harness import Backend, Outcome, Result, UsageError
from harness.backends import hardware, known_issues
from harness.backends.known_issues import KnownIssues
from harness.backends.loading import load_backend
from harness.backends.symptoms import Pin, symptoms_of
from harness.model.settings import LEVELS
from harness.report.entry_text import entry_text, in_ascii, pins
from harness.report.text import printable
from tests.report.records import HOSTILE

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


def test_format_2_is_still_read():
    pinned, on_hardware = known_issues.read(FIXTURE.with_name("known_issues_format_2.toml"))
    symptom = {"tensor": "gradient of x", "kind": "value", "size": 4e-8}
    assert pinned.covers(symptom) and not pinned.covers(symptom | {"size": 1e-7})
    assert pinned.covers({"message": "the backward raised RuntimeError: got [1] but expected [2]"})
    assert (on_hardware.hardware, on_hardware.pins[0].variant) == (("avx512_bf16", "*H100*"), "channels-last")


@pytest.mark.parametrize(("features", "count"), [("avx2 fma", 0), ("avx2 avx512bw avx512_bf16", 1)])
def test_an_entry_holds_only_on_the_hardware_that_it_names(features, count, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {features}\n")
    monkeypatch.setattr(hardware, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(hardware, "names", hardware.names.__wrapped__)
    known = KnownIssues(load_backend("torch"))
    assert len(known.naming("conv_transpose3d", "depthwise", "bfloat16", "cpu")) == count


def test_an_entry_applies_only_to_what_it_names():
    assert judged(gradient="failed").vague_entries
    assert not judged(gradient="failed", output="failed").vague_entries
    for other in [{"case": "plain"}, {"dtype": "float32"}, {"device": "cpu"}, {"version": "2.15.0"}]:
        assert not judged(gradient="failed", **other).vague_entries


WRONG = {"tensor": "gradient of x", "kind": "value", "size": 0.01}
RAISED = {"message": "the forward raised RuntimeError: no kernel for 3 axes"}


@pytest.mark.parametrize(
    ("pin", "symptom", "describes"),
    [
        (WRONG, WRONG, True),
        (WRONG | {"tensor": "Gradient of *"}, WRONG, True),
        ({"tensor": "gradient of x", "size": 0.5}, WRONG, True),
        ({"tensor": "gradient of x", "size": 0.5}, WRONG | {"kind": "nan"}, False),
        ({"tensor": "gradient of x", "kind": "value"}, WRONG, False),
        (WRONG | {"size": float("inf")}, WRONG, False),
        (WRONG | {"tensor": "*"}, WRONG, False),
        (WRONG | {"tensor": "* *"}, WRONG, False),
        (RAISED, RAISED, True),
        ({"message": "*RuntimeError*"}, RAISED, True),
        *(({"message": each}, RAISED, False) for each in ("*", "* *", "*e*", "the * raised *", "*Error: *")),
    ],
)
def test_a_symptom_that_unrelated_failures_would_match_describes_none(pin, symptom, describes):
    assert (Pin.parse(pin).covers(symptom), Pin.parse(pin).describes(symptom)) == (True, describes)


@pytest.mark.parametrize(
    "message", [HOSTILE, "the forward raised Error: 42", "x" * 300, "shape (2, 3): 0x1f"]
)
def test_a_drafted_message_describes_the_one_that_it_came_from(message):
    text = entry_text({"symptoms": pins([{"message": message}]), "reason": HOSTILE[:-4]}, [HOSTILE])
    for form in (text, in_ascii(text)):
        [entry] = tomllib.loads(form)["issue"]
        assert Pin.parse(entry["symptoms"][0]).describes({"message": message})
        assert (entry["reason"], printable(form)) == (HOSTILE[:-4], form)


def test_a_second_opinion_has_a_symptom_unless_it_repeats_a_better_check():
    alone = ("torch-gradcheck", Outcome("failed", "torch.autograd.gradcheck fails"))
    assert symptoms_of(*alone, [alone]) == [{"check": alone[0], "message": alone[1].message}]
    assert symptoms_of(*alone, [("gradient", Outcome("failed")), alone]) == []


def test_an_entry_is_stale_only_if_its_check_ran_and_none_of_its_items_fails():
    assert judged(output="passed").stale is None
    fixed = judged(gradient="passed")
    known_issues.settle_stale([fixed])
    assert "entry 1" in fixed.stale
    known_issues.settle_stale([fixed, judged("two_zeros", gradient="failed")])
    assert fixed.stale is None


@pytest.mark.parametrize(("checks", "is_stale"), [(["gradient"], False), (["gradient", "state"], True)])
def test_an_entry_for_a_variant_is_stale_only_if_all_its_checks_ran(tmp_path, checks, is_stale):
    entry = ENTRY.replace('check = "*"', 'check = ["gradient", "state"]')
    symptom = "{ tensor = 'gradient of x', variant = 'frozen', size = 1.0 }"
    (tmp_path / "known.toml").write_text(f"{entry}symptoms = [{symptom}]")
    outcomes = {name: Outcome("passed") for name in checks}
    result = Result("id", "prod", "one_zero", "float32", "Mine", "cpu", "passed", outcomes)
    known_issues.apply(known_issues.read(tmp_path / "known.toml"), result)
    assert bool(result.stale) == is_stale


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[[issue", "not valid TOML"),
        ("format = 3", "has format 3"),
        (f"format = 1\n{ENTRY}hardware = 'avx2'", "needs `format = 2`"),
        (ENTRY + "symptoms = []", "`symptoms` must be like"),
        (ENTRY + "symptoms = [{ tensor = 'output', kind = 'NaN' }]", "unknown kind"),
        (ENTRY + "symptoms = [{ tensor = 'output', size = 0 }]", "positive number"),
        (ENTRY + "symptoms = [{ kind = 'nan' }]", "either a `tensor`"),
        (ENTRY + "symptoms = [{ tensr = 'output' }]", "did you mean 'tensor'"),
        ("[issue]\nop = 'prod'", r"must start with \[\[issue"),
        (ENTRY.replace("[issue]", "[issues]"), "did you mean 'issue'"),
        (ENTRY.replace("nan for 6", " "), "entry 1: it has no reason"),
        (ENTRY + ENTRY.replace('case = "*"', ""), "entry 2: it needs `case`"),
        (ENTRY.replace('dtype = "*"', 'dtype = "flaot32"'), "did you mean 'float32'"),
        (ENTRY + "crash = true", "did you mean 'crashes'"),
        (ENTRY + "versions = { torch = 'old' }", "`versions` must be like"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(tmp_path, text, complaint):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(UsageError, match=f"known.toml.*{complaint}"):
        known_issues.read(tmp_path / "known.toml")


@pytest.mark.parametrize(("check", "levels"), [("layout", [*LEVELS]), ("shapes", ["thorough"])])
def test_a_crash_of_the_thorough_level_is_expected_at_no_other(tmp_path, check, levels):
    (tmp_path / "known.toml").write_text(ENTRY.replace('check = "*"', f'check = "{check}"\ncrashes = true'))
    (issue,) = known_issues.read(tmp_path / "known.toml")
    assert [level for level, checks in LEVELS.items() if issue.crashes_in(checks)] == levels
