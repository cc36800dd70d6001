"""Precision belongs to a tensor: one narrow tensor does not widen the bound of the others."""

import pytest
import torch
from torch.nn import functional

from tests.judge.kernels import judged, randn

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
FLOAT8S = [E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def rotary(x, positions, through=None):
    half = x.shape[-1] // 2
    positions = positions.to(through).float() if through else positions.float()
    angles = positions[:, None] * 10000 ** -(torch.arange(half).float() / half)
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(
        x.dtype
    )


@pytest.mark.parametrize("positions", [torch.arange(600), torch.arange(600.0)], ids=["integer", "float32"])
@pytest.mark.parametrize(("through", "status"), [(None, "passed"), (BF16, "failed")])
def test_angles_are_float32_in_a_bfloat16_rotary_embedding(positions, through, status):
    x = randn(600, 16, dtype=BF16).requires_grad_()
    assert judged(lambda x, p: rotary(x, p, through), x, positions, reference=rotary).status == status


@pytest.mark.parametrize(
    "keep", [lambda m: m.to(BF16), lambda m: 1 - (~m).to(BF16)], ids=["cast", "arithmetic"]
)
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.0001, "failed")])
def test_a_mask_in_bfloat16_loses_nothing(keep, factor, status):
    x = randn(6, 32)
    result = judged(lambda x, m: x.exp() * m * factor, x, x > -1, reference=lambda x, m: x.exp() * keep(m))
    assert result.status == status


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.0001, "failed")])
def test_a_float32_output_beside_a_bfloat16_one(factor, status):
    def both(x, factor=1):
        return x.float().softmax(-1).to(x.dtype), x.float().logsumexp(-1) * factor

    assert judged(lambda x: both(x, factor), randn(6, 32, dtype=BF16), reference=both).status == status


def test_a_float32_loss_of_a_bfloat16_layer_has_the_layers_rounding():
    def loss(x, w):
        hidden = functional.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype)
        return (hidden @ w).float().logsumexp(-1)

    result = judged(
        lambda x, w: loss(x, w), randn(6, 32, dtype=BF16), randn(32, 8, dtype=BF16), reference=loss
    )
    assert result.status == "passed" and "narrow-reference" in result.allowances


def test_a_reference_under_autocast_lets_the_kernel_round_too():
    def layer(x, w):
        with torch.autocast("cpu", BF16):
            return functional.gelu(x @ w).float()

    def by_hand(x, w):
        return functional.gelu(x.to(BF16) @ w.to(BF16)).float()

    assert judged(by_hand, randn(6, 32), randn(32, 8, seed=1), reference=layer).status == "passed"


@pytest.mark.parametrize("dtype", [*FLOAT8S, torch.int8], ids=str)
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.001, "failed")])
def test_a_product_of_8_bit_inputs_is_held_to_float32(dtype, factor, status):
    def product(a, b):
        return a.float() @ b.float().T

    a, b = ((10 * randn(8, 64, seed=seed)).to(dtype) for seed in (0, 1))
    result = judged(
        lambda a, b: product(a.float().flip(1), b.float().flip(1)) * factor,
        a,
        b,
        reference=product,
        checks=["output"],
    )
    assert result.status == status


def largest(dtype):
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def quantise(x, dtype):
    blocks = x.float().unflatten(-1, (-1, 32))
    scale = blocks.abs().amax(-1, keepdim=True) / largest(dtype)
    scaled = (blocks / scale).clamp(-largest(dtype), largest(dtype))
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale


def by_reciprocal(x, dtype, truncate=False, scale_error=1.0):
    blocks = x.float().unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1, keepdim=True)
    scaled = (blocks * (largest(dtype) / peak)).clamp(-largest(dtype), largest(dtype))
    codes = (scaled if dtype.is_floating_point or truncate else scaled.round()).to(dtype)
    if truncate and dtype.is_floating_point:
        codes = (codes.view(torch.uint8) - (codes.float().abs() > scaled.abs()).byte()).view(dtype)
    return codes, peak / largest(dtype) * scale_error


@pytest.mark.parametrize("source", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2fnuz, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("fault", "status"), [({}, "passed"), ({"truncate": True}, "failed"), ({"scale_error": 1.001}, "failed")]
)
def test_a_block_quantiser_must_round(source, dtype, fault, status):
    result = judged(
        lambda x: by_reciprocal(x, dtype, **fault),
        randn(16, 128, dtype=source),
        reference=lambda x: quantise(x, dtype),
        checks=["output"],
    )
    assert result.status == status


@pytest.mark.parametrize(("rounding", "status"), [(torch.ceil, "passed"), (torch.floor, "failed")])
def test_a_power_of_two_scale(rounding, status):
    def scale(x, rounding=torch.ceil):
        return rounding(x.abs().amax(-1).log2()).exp2().to(torch.float8_e8m0fnu)

    assert (
        judged(lambda x: scale(x, rounding), randn(8, 32), reference=scale, checks=["output"]).status
        == status
    )
