"""What a solution inherits from its task, and what it sets or says for itself."""

import pytest

from tests.tasks.files import RELU, TF32, solution, task

slow = pytest.mark.slow
# A CPU has no TF32, so this product reads the flag as cuBLAS does.
CUBLAS = f"""
{TF32}

def product(a, b):
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return tf32(a) @ tf32(b) if allowed else a.detach() @ b.detach()
"""
PRODUCT = task("x @ x.T", width=16)
ALLOW = "torch.backends.cuda.matmul.allow_tf32 = True"


@pytest.mark.parametrize(
    "where",
    [
        {"before": CUBLAS + ALLOW},
        pytest.param({"before": CUBLAS + "torch.set_float32_matmul_precision('high')"}, marks=slow),
        pytest.param({"before": CUBLAS + "torch.backends.fp32_precision = 'tf32'"}, marks=slow),
        pytest.param({"before": CUBLAS, "init": ALLOW}, marks=slow),
    ],
    ids=["import", "matmul precision", "generic flag", "constructor"],
)
def test_a_solution_is_judged_under_the_flags_that_it_sets(check, where):
    code, text = check(PRODUCT, solution("product(x, x.T)", **where))
    assert code == 1 and "the output is wrong" in text and "turns on tf32" in text, text


@slow
def test_it_passes_without_the_flag_or_with_the_precision_declared(check):
    declared = check(PRODUCT, solution("product(x, x.T)", before=CUBLAS + ALLOW), "--precision", "tf32")
    assert declared.code == 0, declared.text
    code, text = check(PRODUCT, solution("product(x, x.T)", before=CUBLAS))
    assert code == 0 and "turns on" not in text, text


@slow
def test_autocast_that_is_turned_on_at_import_stays_on(check):
    before = "torch.set_autocast_enabled('cpu', True)"
    code, text = check(PRODUCT, solution("(x @ x.T).float()", before=before))
    assert code == 1 and "turns on autocast" in text, text


BORROWING = """
class ModelNew(Model):
    def forward(self, x):
        return F.relu(scaled(x.reshape(batch_size, -1)))%s
"""
LENDING = task("scaled(x).relu()") + "\nfactor = 3\n\ndef scaled(x):\n    return factor * x\n"


def test_a_solution_may_use_the_tasks_names(check):
    code, text = check(LENDING, BORROWING % "", "--set", "batch_size=2")
    assert code == 0, text


@slow
def test_it_cannot_change_them_for_the_task(check):
    patching = "scaled.__globals__['factor'] = 4\nModel.forward = lambda self, x: 4 * x.relu()\n"
    code, text = check(LENDING, patching + BORROWING % "")
    assert code == 1 and "the output is wrong" in text, text
    code, text = check(LENDING, BORROWING % " + missing")
    assert code == 1 and "NameError" in text, text


SURROGATE = "raise ValueError('caf\\udce9')"


@slow
@pytest.mark.parametrize(
    ("text", "status"),
    [
        (solution(f"{SURROGATE}\nreturn x"), 1),
        (solution("x", SURROGATE), 1),
        (solution("x", before=SURROGATE), 2),
    ],
    ids=["forward", "constructor", "import"],
)
def test_half_a_surrogate_pair_in_an_error_is_escaped(check, record, text, status):
    code, said = check(RELU, text, "--out", "out")
    assert code == status and "caf\\udce9" in said, said
    assert "caf\\udce9" in record(RELU, text)["message"]
