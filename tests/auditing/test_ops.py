"""ATen ops: each form of call is judged, against an answer that is not the kernel's own."""

import re
from functools import partial

import pytest
import torch
from torch import nn

import harness
from tests.auditing import models
from tests.auditing.planting import (
    entry,
    failing,
    headline,
    layers,
    overridden,
    passing,
    rough_silu_backward,
    silu_backward,
    train,
    wrong,
)


def product(left, right):
    return (left.double()[:, :, None] * right.double()).sum(1).to(left.dtype)


def test_the_answer_names_op_module_phase_and_line_and_replays(tmp_path, explaining):
    class Gate(nn.Module):
        def forward(self, x):
            return nn.functional.silu(x)

    model = layers(nn.Tanh(), Gate())
    with overridden("silu_backward", rough_silu_backward):
        result = failing(partial(train, model), model, error_dir=tmp_path).result
        first, second, third, *_ = result.message.splitlines()
        assert first == "aten.silu_backward in 3 (Gate), backward: the output is wrong"
        assert second.endswith(f"{__file__}:{Gate.forward.__code__.co_firstlineno + 1}")
        assert third.startswith("  judged against ") and "1.001" in result.message
        assert result.replay in result.message
        with pytest.raises(harness.VerificationError, match="silu_backward"):
            eval(result.replay)
    assert eval(result.replay).status == "passed"


def test_the_command_replays_an_op(project):
    model = layers(nn.SiLU())
    with overridden("silu_backward", rough_silu_backward):
        saved = failing(partial(train, model), model, error_dir="failures").result.saved
        assert project.harness("replay", saved).code == 1
    code, text = project.harness("replay", "failures", "--prune")
    assert code == 0 and "stock PyTorch's kernel" in text and "kept" in text


def test_errors_do_not_compound():
    model = layers(*(nn.Tanh() for _ in range(3)), nn.SiLU(), *(nn.Tanh() for _ in range(3)))
    with overridden("silu", lambda x: x * x.sigmoid() * 1.001):
        assert wrong(failing(partial(train, model), model)) == [("aten.silu", "7", "forward")]


def test_a_sound_override_passes():
    model = layers(nn.SiLU())
    with overridden("silu_backward", lambda cotangent, x: silu_backward(cotangent, x).to(x.dtype)):
        passing(partial(train, model), model)


def test_each_op_says_what_it_was_judged_against():
    x = torch.randn(2, 3, 5, requires_grad=True)
    audit = passing(
        lambda: (
            nn.functional.adaptive_max_pool2d(nn.functional.hardswish(x.softmax(-1)) * (x > 0), 2)
            .square()
            .sum()
            .backward()
        )
    )
    assert entry(audit, "aten._softmax").references == {"the catalogue"}
    assert entry(audit, "aten.gt").references == {"a formula"}
    assert entry(audit, "aten.hardswish_backward", "backward").references == {"a decomposition"}
    assert entry(audit, "aten.adaptive_max_pool2d_backward", "backward").references == {"a clean process"}


def test_an_op_with_no_decomposition_is_not_its_own_reference():
    def kernel(cotangent, x, indices):
        return nn.functional.max_unpool2d(cotangent, indices, 2) / 1.001

    x = torch.randn(2, 4, 6, requires_grad=True)
    with overridden("adaptive_max_pool2d_backward", kernel):
        audit = failing(lambda: nn.functional.adaptive_max_pool2d(x, (2, 3)).square().sum().backward())
    assert "judged against a clean process" in audit.result.message


def test_a_wrong_kernel_does_not_spoil_the_decompositions_of_others():
    model = layers(nn.SiLU(), nn.Sigmoid())
    with overridden("sigmoid", lambda x: 1.001 / (1 + (-x).exp())):
        audit = failing(partial(train, model), model)
    assert wrong(audit) == [("aten.sigmoid", "3", "forward")]
    assert entry(audit, "aten.silu_backward", "backward").status == "passed"


def test_a_kernel_that_ignores_strides_is_caught_on_the_steps_own():
    def kernel(left, right):
        return product(left.as_strided(left.shape, (left.shape[1], 1)), right)

    model = layers(nn.Tanh())
    with overridden("mm", kernel):
        audit = failing(partial(train, model), model)
    assert headline(audit) == "aten.mm in 0 (Linear), backward"


@pytest.mark.parametrize(
    ("name", "kernel", "call"),
    [
        ("exp_", lambda x: x.copy_(x.expm1() + 1.001), lambda x: x.exp_()),
        ("exp.out", lambda x, out: out.copy_(x.expm1() + 1.001), lambda x: torch.exp(x, out=torch.empty(9))),
        ("_foreach_exp", lambda xs: [x.expm1() + 1.001 for x in xs], lambda x: torch._foreach_exp([x, -x])),
    ],
    ids=["in-place", "out", "foreach"],
)
def test_each_form_of_an_op_is_judged(name, kernel, call):
    passing(partial(call, torch.randn(9)))
    with overridden(name, kernel):
        assert headline(failing(partial(call, torch.randn(9)))).startswith(f"aten.{name.partition('.')[0]} ")


def test_a_foreach_kernel_that_forgets_its_last_tensor_is_caught():
    def kernel(tensors, factor):
        for each in tensors[:2]:
            each.mul_(factor)

    with overridden("_foreach_mul_.Scalar", kernel):
        failing(partial(torch._foreach_mul_, [torch.randn(4) for _ in range(3)], 0.5))


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamW-foreach": partial(torch.optim.AdamW, foreach=True),
    "AdamW-fused": partial(torch.optim.AdamW, fused=True, amsgrad=True),
    "Adam-fused": partial(torch.optim.Adam, fused=True, weight_decay=0.1, maximize=True),
    "SGD-fused": partial(torch.optim.SGD, fused=True, momentum=0.9, nesterov=True),
    "Adagrad-fused": partial(torch.optim.Adagrad, fused=True),
    "RMSprop-foreach": partial(torch.optim.RMSprop, foreach=True, centered=True),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_sound_optimizers_pass(make):
    model = layers(nn.Tanh())
    optimizer = make(model.parameters())
    audit = passing(lambda: [train(model, optimizer) for _ in range(2)], model)
    assert audit.result.checks["optimizer"].status == "passed"


def _rough_addcdiv(parameter, top, bottom, value=1):
    return parameter.add_(top / bottom, alpha=1.01 * value)


def _rough_foreach_addcdiv(*lists):
    for each in zip(*lists):
        _rough_addcdiv(*each)


def _adam_for_adamw(*args, **kwargs):
    torch._fused_adam_(*args, **kwargs)


@pytest.mark.parametrize(
    ("optimizer", "name", "kernel"),
    [
        ("AdamW", "addcdiv_", _rough_addcdiv),
        ("AdamW-foreach", "_foreach_addcdiv_.ScalarList", _rough_foreach_addcdiv),
        ("AdamW-fused", "_fused_adamw_", _adam_for_adamw),
    ],
)
def test_a_wrong_optimizer_kernel_is_named(optimizer, name, kernel):
    model = layers(nn.Tanh())
    with overridden(name, kernel):
        audit = failing(partial(train, model, OPTIMIZERS[optimizer](model.parameters())), model)
    assert headline(audit) == f"aten.{name.partition('.')[0]} in 0 (Linear), optimizer"


def test_a_norm_whose_parameters_are_wider_than_its_input_passes():
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4), nn.LayerNorm(9))
    with torch.autocast("cpu", torch.bfloat16):
        passing(lambda: model(torch.randn(2, 2, 9)).sin().sum().backward(), model)


@pytest.mark.parametrize(
    "resample",
    [
        partial(nn.functional.interpolate, scale_factor=1.7, mode="bilinear"),
        partial(nn.functional.interpolate, size=(5, 171), mode="bicubic", align_corners=True),
        partial(nn.functional.interpolate, size=(3, 41), mode="bicubic", antialias=True),
        lambda x: nn.functional.interpolate(x[0], size=333, mode="linear"),
        lambda x: nn.functional.grid_sample(x, x.view(1, 3, 97, 2).tanh(), align_corners=False),
    ],
    ids=["bilinear", "bicubic", "antialias", "linear", "grid"],
)
def test_a_kernel_may_round_the_coordinates_that_it_reads_at(resample):
    torch.manual_seed(0)
    passing(lambda: resample(torch.randn(1, 2, 3, 97, requires_grad=True)).sin().sum().backward())


def test_a_wrong_gradient_of_an_interpolation_is_caught():
    def kernel(cotangent, _, size, *rest):
        weights = nn.functional.interpolate(torch.eye(size[-1])[None], cotangent.shape[-1], mode="linear")
        return 1.001 * cotangent @ weights[0].T

    x = torch.randn(1, 2, 97, requires_grad=True)
    with overridden("upsample_linear1d_backward", kernel):
        audit = failing(lambda: nn.functional.interpolate(x, 333, mode="linear").sin().sum().backward())
    assert wrong(audit) == [("aten.upsample_linear1d_backward", "", "backward")]


def test_loss_scaling_and_clipping_pass():
    model, scaler = layers(nn.Tanh()), torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(torch.randn(6, 8)).float().square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    passing(lambda: [step() for _ in range(2)], model)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1, "scale_grad_by_freq": True}], ids=str)
def test_the_gradient_of_an_embedding(options):
    model = nn.Embedding(5, 4, **options)

    def step():
        model(torch.tensor([[0, 1, 3], [3, 1, 3]])).sin().sum().backward()

    def last_write_wins(cotangent, indices, count, *_):
        return cotangent.new_zeros(count, 4).index_copy(0, indices.flatten(), cotangent.flatten(0, 1))

    passing(step)
    with overridden("embedding_dense_backward", last_write_wins):
        assert wrong(failing(step)) == [("aten.embedding_dense_backward", "", "backward")]


def test_determinants_pass():
    x = torch.randn(3, 3, requires_grad=True)
    passing(lambda: (torch.linalg.slogdet(x)[1] + torch.linalg.det(x)).backward())


@pytest.mark.slow
def test_explaining_a_failure_keeps_the_shapes_that_an_internal_kernel_trusts(explaining):
    model, loss = models.build("lstm")
    stock = torch.library.get_kernel("aten::mkldnn_rnn_layer_backward", "CPU")
    shapes = set()

    def kernel(*args):
        shapes.add(args[0].shape)
        first, *others = stock.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        return first * 1.01, *others

    with overridden("mkldnn_rnn_layer_backward", kernel):
        assert headline(failing(lambda: loss().backward(), model)).startswith(
            "aten.mkldnn_rnn_layer_backward"
        )
    assert shapes == {(12, 3, 16), (12, 3, 24)}


def test_the_first_calls_of_a_signature_are_judged_or_all():
    x, calls = torch.randn(5), []

    def late(x):
        calls.append(x)
        return x * x.sigmoid() + 0.01 * (len(calls) == 5)

    def step():
        calls.clear()
        for _ in range(6):
            nn.functional.silu(x)

    with overridden("silu", late):
        assert passing(step).result.message == "3 of 6 calls judged, 3 repeated a signature"
        message = failing(step, calls="all").result.message
    assert "run again on the same inputs, it is right" in message
    assert re.search(r"6 of 6 calls judged, 1 failed$", message)


def test_any_over_an_empty_list_of_axes_reduces_nothing():
    passing(lambda: torch.ops.aten.any.dims(torch.eye(3), []))
