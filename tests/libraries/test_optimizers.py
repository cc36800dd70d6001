from functools import partial

import pytorch_optimizer
import torch
from lion_pytorch import Lion
from pytorch_optimizer.loss.bi_tempered import bi_tempered_logistic_loss

import harness


def two_steps(optimizer_class, **options):
    def train(weight, first, second):
        weight = weight.detach().clone().requires_grad_()
        optimizer = optimizer_class([weight], lr=0.1, weight_decay=0.01, **options)
        for gradient in first, second:
            weight.grad = gradient.detach().clone()
            optimizer.step()
        return weight.detach()

    return train


def test_lion():
    harness.check(two_steps(Lion), *torch.randn(3, 4, 6), reference=two_steps(pytorch_optimizer.Lion))


def test_optimizer_radam():
    stock = two_steps(torch.optim.RAdam, decoupled_weight_decay=True)
    ours = two_steps(pytorch_optimizer.RAdam, degenerated_to_sgd=True)
    harness.check(ours, *torch.randn(3, 4, 6), reference=stock)


def test_optimizer_bi_tempered_loss():
    # Its gradient is that of the fixed point, which the default of 5 iterations does not reach.
    harness.check(
        partial(bi_tempered_logistic_loss, num_iters=50), torch.randn(4, 6), torch.randint(6, (4,)), 0.8, 1.2
    )
