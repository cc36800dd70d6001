import einops
import torch
from diffusers import DDIMScheduler
from diffusers.models.attention_processor import Attention, AttnProcessor
from diffusers.models.normalization import RMSNorm
from torch import nn
from torch.nn import functional as F
from vector_quantize_pytorch import FSQ, VectorQuantize

import harness
from tests.verdicts import raises_failure


def test_diffusers_attention():
    fused = Attention(8, heads=2, dim_head=4)
    plain = Attention(8, heads=2, dim_head=4, processor=AttnProcessor())
    harness.check(fused, torch.randn(2, 5, 8), reference=plain)


def test_diffusers_rms_norm():
    harness.check(RMSNorm(8, eps=1e-6), torch.randn(2, 5, 8), reference=nn.RMSNorm(8, eps=1e-6))


def test_diffusers_add_noise():
    sample, noise = torch.randn(2, 2, 3, 4, 5)
    harness.check(DDIMScheduler().add_noise, sample, noise, torch.tensor([10, 700]))


def test_vector_quantize():
    # Its gradient is straight-through, and with no reference there is nothing else to compare.
    with raises_failure("the gradient to x is wrong"):
        harness.check(VectorQuantize(dim=4, codebook_size=6), torch.randn(2, 5, 4))


def test_vector_quantize_finite_scalars():
    with raises_failure("the gradient to z is wrong"):
        harness.check(FSQ([5, 4, 3]), torch.randn(2, 6, 3))


def test_einops_max_pool():
    harness.check(
        lambda x: einops.reduce(x, "b c (h 2) (w 2) -> b c h w", "max"),
        torch.randn(2, 3, 4, 6),
        reference=lambda x: F.max_pool2d(x, 2),
    )
