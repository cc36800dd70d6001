"""The cases of the ops that people fuse pass sound kernels, and catch the faults that such kernels have."""

from functools import partial

import pytest

from harness import engine, reference
from harness.backends.torch import TorchBackend
from harness.backends.torch_ops import class_losses
from harness.model.case import Case, cases
from harness.model.dtypes import FLOATS
from harness.model.inputs import indices, normal, positive, uniform
from harness.model.settings import Settings
from tests.catalogue import fused_kernels
from tests.catalogue.differences import verdicts
from tests.catalogue.inventory import CASES, valid_cases

SETTINGS = Settings(checks=("output", "gradient"))
USUAL = ("float32", "bfloat16")
ONLINE = dict.fromkeys(["no_max", "dropped_tail", "masked_block", "no_rescale", "zero_padding"], USUAL)
ROW_NORM = {
    **dict.fromkeys(["fixed_eps", "eps_outside_root", "unbiased"], USUAL),
    "half_accumulator": ["bfloat16"],
    "half_squares": ["float16"],
}
# For each op, each fault and the dtypes in which it must be caught.
FAULTS = {
    "softmax": ONLINE | {"peak_starts_at_zero": USUAL, "half_accumulator": ["bfloat16"]},
    "layer_norm": ROW_NORM | {"one_pass_variance": ["float32"], "unmasked_padding": USUAL},
    "rms_norm": ROW_NORM,
    "cross_entropy": ONLINE
    | dict.fromkeys(
        ["ignored_are_counted", "unweighted_count", "ignored_rows_get_gradient", "smoothing_skips_target"],
        USUAL,
    ),
    "scaled_dot_product_attention": ONLINE
    | dict.fromkeys(
        [
            "unseeing_row",
            "default_scale_in_backward",
            "no_mask_gradient",
            "heads_tiled",
            "causal_from_the_end",
        ],
        USUAL,
    ),
    "dropout": dict.fromkeys(
        [
            "mask_repeats_by_block",
            "keeps_share_p",
            "unscaled",
            "other_mask_in_backward",
            "drops_in_evaluation",
        ],
        USUAL,
    ),
}


def results(name, dtype, kernel):
    class Mine(TorchBackend):
        ops = {name: kernel}

    for case in valid_cases(name):
        if dtype in CASES[name].dtypes(case):
            yield engine.run(engine.case_task(CASES[name], case, dtype, Mine(), settings=SETTINGS))


def not_passed(name, dtype, kernel):
    return [f"{each.id}: {each.message}" for each in results(name, dtype, kernel) if each.status != "passed"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FAULTS)
def test_sound_kernel_passes(name, dtype):
    assert not not_passed(name, dtype, getattr(fused_kernels, name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "dtype"),
    [(name, fault, dtype) for name in FAULTS for fault, dtypes in FAULTS[name].items() for dtype in dtypes],
)
def test_fault_is_caught(name, fault, dtype):
    faulty = partial(getattr(fused_kernels, name), fault=fault)
    assert any(result.status == "failed" for result in results(name, dtype, faulty))


def test_linear_cross_entropy_for_older_torch_passes():
    assert not not_passed("linear_cross_entropy", "float32", class_losses.linear_cross_entropy)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        (
            "cross_entropy",
            Case(normal(6, 4), indices(6, high=4), positive(4), ignore_index=1, label_smoothing=0.2),
        ),
        ("nll_loss", Case(normal(2, 4, 3), indices(2, 3, high=4), positive(4))),
        (
            "linear_cross_entropy",
            Case(normal(2, 3), normal(4, 5, 3), indices(2, 5, high=4), weight=positive(4)),
        ),
        ("mse_loss", Case(normal(3), normal(2, 3), weight=positive(3))),
        ("binary_cross_entropy", Case(uniform(2, 3, low=0.1, high=0.9), uniform(2, 3), positive(3))),
        (
            "binary_cross_entropy_with_logits",
            Case(normal(2, 3), uniform(2, 3), positive(3), pos_weight=positive(3)),
        ),
        ("soft_margin_loss", Case(normal(2, 3), normal(2, 3))),
        ("margin_ranking_loss", Case(normal(9), normal(9), normal(9), margin=1)),
        ("rotary_embedding", Case(normal(2, 3, 5), normal(3, 2), normal(3, 2), interleaved=True)),
    ],
)
def test_gradients_that_no_case_demands_are_right(name, case):
    op = getattr(reference, name)
    assert set(verdicts(op, cases(op, only=case).build("only", "float64"))) == {"agrees"}
