"""ctc_loss has PyTorch's gradient, which is right once it has passed back through a log_softmax."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from harness import reference
from harness.backends.loading import load_backend
from harness.backends.torch import TorchBackend
from tests.backends.running import case_sets, verdict


@pytest.mark.parametrize("case", ["padded", "impossible", "unnormalized", "unbatched"])
def test_stock_torch_is_verified(case):
    assert verdict(load_backend("torch"), "ctc_loss", case, "float64").status == "passed"


def test_a_gradient_one_percent_off_fails():
    class Off(TorchBackend):
        ops = {"ctc_loss": lambda x, *rest: functional.ctc_loss(1.01 * x - 0.01 * x.detach(), *rest)}

    assert verdict(Off(), "ctc_loss").checks["gradient"].status == "failed"


def test_through_a_log_softmax_it_is_the_derivative():
    ctc_loss = case_sets()["ctc_loss"].op
    rest = list(case_sets()["ctc_loss"].build("padded", "float64").arrays[1:])

    class Reference(torch.autograd.Function):
        @staticmethod
        def forward(ctx, log_probs):
            ctx.array = log_probs.detach().numpy()
            return torch.tensor(ctc_loss(ctx.array, *rest))

        @staticmethod
        def backward(ctx, g):
            options = {"blank": 0, "reduction": "mean", "zero_infinity": False}
            return torch.tensor(ctc_loss.vjp_rule(g.numpy(), None, ctx.array, *rest, **options))

    logits = torch.randn(6, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(
        lambda x: Reference.apply(x.log_softmax(-1)), logits.requires_grad_(), check_undefined_grad=False
    )


def test_a_blank_among_the_targets_is_refused():
    with pytest.raises(ValueError, match="holds the blank"):
        reference.ctc_loss(np.zeros((3, 1, 2)), np.array([[1, 0]]), np.array([3]), np.array([2]))
