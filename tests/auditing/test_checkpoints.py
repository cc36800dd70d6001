"""A checkpointed region must give in the backward what it gave in the forward."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.auditing.planting import failing, passing, through, wrong

pytestmark = pytest.mark.parametrize("reentrant", [False, True])


@pytest.mark.parametrize("shape", [(6, 8), (70, 70)], ids=str)
@pytest.mark.parametrize("same", [True, False])
def test_the_dropout_mask_must_be_the_same(reentrant, same, shape):
    region = partial(checkpoint, nn.Dropout(), use_reentrant=reentrant, preserve_rng_state=same)
    audit = (passing if same else failing)(partial(through, region, shape=shape))
    assert same or wrong(audit) == [("checkpoint", "", "backward")]
    assert same or "run again for the backward, it gives other values" in audit.result.message


@pytest.mark.parametrize("same", [True, False])
def test_a_mask_that_is_saved_as_bytes_is_compared(reentrant, same):
    def drop(x):
        return x * (torch.rand(x.shape) > 0.5).byte()

    region = partial(checkpoint, drop, use_reentrant=reentrant, preserve_rng_state=same)
    (passing if same else failing)(partial(through, region, shape=(40,)))


@pytest.mark.parametrize("change", [0.0, 1e-7, 1e-3])
def test_a_flag_must_not_change_by_more_than_rounding(reentrant, change):
    def step():
        scale = 1.0
        y = checkpoint(
            lambda x: (scale * x).sin(), torch.randn(64, requires_grad=True), use_reentrant=reentrant
        )
        scale += change
        y.sum().backward()

    torch.manual_seed(0)
    (failing if change > 1e-6 else passing)(step)


def test_running_statistics_may_have_moved(reentrant):
    passing(partial(through, partial(checkpoint, nn.BatchNorm1d(8), use_reentrant=reentrant)))
