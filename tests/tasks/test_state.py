"""`harness check` on parameters, buffers and written inputs, and on what a solution leaves uncompared."""

import shlex

import pytest

from tests.tasks.files import solution, task
from tests.tasks.state_files import SOUND, SOUND_IN_EVAL_MODE, UNPROVED, WRONG, WRONG_IN_EVAL_MODE

QUICK = ("a weight of ones ignored", "a mean that is not updated", "a batch norm written out")


def rows(*tables):
    """Each table comes with the options that it needs."""
    return [
        pytest.param(row, options, id=name, marks=() if name in QUICK else pytest.mark.slow)
        for table, *options in tables
        for name, row in table.items()
    ]


@pytest.mark.parametrize(("wrong", "options"), rows([WRONG], [WRONG_IN_EVAL_MODE, "--eval"]))
def test_a_wrong_solution_fails(check, wrong, options):
    code, text = check(wrong.task, wrong.solution, *options)
    assert code == 1 and wrong.words in text, text


@pytest.mark.parametrize(("files", "options"), rows([SOUND], [SOUND_IN_EVAL_MODE, "--eval"]))
def test_a_sound_solution_passes(check, files, options):
    code, text = check(*files, *options)
    assert code == 0, text


@pytest.mark.slow
@pytest.mark.parametrize("name", UNPROVED)
def test_what_was_not_compared_is_no_pass_until_it_is_waived_as_the_message_says(check, name):
    *files, flags = UNPROVED[name]
    code, text = check(*files)
    assert code == 2 and text.startswith("INCONCLUSIVE") and flags in text, text
    code, text = check(*files, *shlex.split(flags))
    assert code == 0, text


@pytest.mark.slow
def test_no_strict_turns_it_into_a_warning(check, record):
    *files, flags = UNPROVED["a backward that withholds a gradient"]
    code, text = check(*files, "--no-strict")
    assert code == 0 and "warning: not compared" in text, text
    assert flags in record(*files, "--no-strict")["unproved"][0]


@pytest.mark.slow
def test_a_buffer_can_be_waived_by_name(check):
    code, text = check(*WRONG["another momentum"][:2], "--skip", "bn.running_mean")
    assert code == 0 and "bn.running_mean was waived" in text, text


@pytest.mark.slow
def test_waiving_a_layer_that_is_called_output_does_not_waive_the_output(check):
    init = "self.output = nn.LayerNorm(width)"
    code, text = check(
        task("self.output(x)", init), solution("2 * self.output(x).data", init), "--skip", "output"
    )
    assert code == 1 and "the output is wrong" in text, text


@pytest.mark.slow
def test_a_gradient_that_cancels_at_the_initial_values_is_judged_at_the_trained_ones(check):
    # The second norm all but undoes the first one's weight, as long as the first one's bias is zero.
    forward, init = "self.b(self.a(x).relu())", "self.a, self.b = (nn.BatchNorm1d(width, 1e-7) for _ in 'ab')"
    cancelling = task(forward, init, batch=64, width=16)
    code, text = check(cancelling, solution(forward, init), "--skip", "trained")
    assert code == 2 and "not compared: the gradient to a.weight" in text, text
    assert check(cancelling, solution(forward, init)).code == 0
    doubled = solution(forward, f"{init}; self.a.weight.register_hook(lambda g: 2 * g)")
    code, text = check(cancelling, doubled)
    assert code == 1 and "the gradient to a.weight is wrong" in text, text


@pytest.mark.slow
def test_an_output_that_overflows_is_no_pass(check):
    overflowing = "(x * 1e3).half().exp().detach()"
    code, text = check(task(overflowing), solution(overflowing))
    assert code == 2 and "not compared: the output" in text, text
    assert check(task(overflowing), solution(overflowing), "--no-strict").code == 2
