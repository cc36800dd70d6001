"""What ten times the layers of a model, or the tensors of a list, cost in processor time."""

from functools import partial

import pytest
import torch
from torch import nn

import harness
from tests.benchmarks.test_failing_speed import processor_time


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + 0.3 * self.linear(x).tanh()


class PlainBlock(Block):
    def forward(self, x):
        return x + 0.3 * (x @ self.linear.weight.T + self.linear.bias).tanh()


def model(layers, has_reference):
    fn, reference = (nn.Sequential(*(kind() for _ in range(layers))) for kind in (Block, PlainBlock))
    reference.load_state_dict(fn.state_dict())
    return partial(harness.check, fn, torch.randn(4, 8), reference=reference if has_reference else None)


def tensors(count):
    return [torch.randn(3 + at % 5, 4) for at in range(count)]


def sgd(count):
    def fused(params, grads):
        torch._foreach_add_(params, grads, alpha=-0.1)

    def plain(params, grads):
        for param, grad in zip(params, grads):
            param.copy_(param - 0.1 * grad)

    return partial(harness.check, fused, tensors(count), tensors(count), reference=plain)


def clipping(count):
    def fused(grads):
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        torch._foreach_mul_(grads, (1 / (norm + 1e-6)).clamp(max=1))

    def plain(grads):
        norm = sum(grad.square().sum() for grad in grads).sqrt()
        for grad in grads:
            grad.mul_((1 / (norm + 1e-6)).clamp(max=1))

    return partial(harness.check, fused, tensors(count), reference=plain)


CHECKS = {
    "layers": partial(model, has_reference=True),
    "layers-alone": partial(model, has_reference=False),
    "sgd": sgd,
    "clipping": clipping,
}


@pytest.mark.parametrize("name", CHECKS)
def test_ten_times_as_many(name, benchmark, note):
    torch.manual_seed(0)
    few, many = CHECKS[name](8), CHECKS[name](80)
    assert few().status == "passed"
    small, large = processor_time(few), benchmark.pedantic(processor_time, [many])
    note(eight_s=small, eighty_s=large, ratio=large / small)
