"""Models with kinks, routing, buffers, wrappers and other names."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness.model.allowances import withheld
from tests.comparing.loops import ADAM, IMAGES, Renamed, agree, batches, cnn, loop, loss_of, mlp, part

pytestmark = pytest.mark.slow
BFLOAT16 = {"autocast": torch.bfloat16}


class PlainNorm(nn.Module):
    def __init__(self, size, correction=1):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.mean, self.var, self.correction = (
            nn.Buffer(torch.zeros(size)),
            nn.Buffer(torch.ones(size)),
            correction,
        )

    def forward(self, x):
        x = x.movedim(1, -1)
        var, mean = torch.var_mean(x, (0, 1, 2), correction=0)
        self.mean = self.mean.lerp(mean.detach(), 0.1)
        self.var.lerp_(x.detach().var((0, 1, 2), correction=self.correction), 0.1)
        return ((x - mean) * (var + 1e-5).rsqrt() * self.scale + self.shift).movedim(-1, 1)


class Experts(nn.Module):
    def __init__(self, dense=False, detached=False):
        super().__init__()
        self.router, self.experts = nn.Linear(12, 8), nn.ModuleList(nn.Linear(12, 4) for _ in range(8))
        self.dense, self.detached = dense, detached

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).float().topk(2)
        weights, total = weights.detach() if self.detached else weights, torch.zeros(len(x), 4)
        for index, expert in enumerate(self.experts):
            if self.dense:
                total = total + expert(x) * (weights * (chosen == index)).sum(1, keepdim=True)
            else:
                rows, ranks = torch.where(chosen == index)
                total = total.index_add(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return total


class Adapted(nn.Module):
    def __init__(self, merged=False, scale=2):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(12, 4), nn.Linear(12, 2, False), nn.Linear(2, 4, False)
        self.base.requires_grad_(False)
        nn.init.zeros_(self.up.weight)
        self.merged, self.scale = merged, scale

    def forward(self, x):
        if self.merged:
            return functional.linear(
                x, self.base.weight + 2 * self.up.weight @ self.down.weight, self.base.bias
            )
        return self.base(x) + self.scale * self.up(self.down(x))


def test_kinks_that_half_precision_crosses():
    def doubled():
        (model := cnn())[0].weight.register_hook(lambda gradient: 2 * gradient)
        return model

    runs = loop(shape=(64, 12), **BFLOAT16), loop(shape=(64, 12))
    assert "near-kink" in agree(*runs, steps=5).allowances
    agree(loop(cnn, shape=IMAGES, **BFLOAT16), loop(cnn, shape=IMAGES))
    part(loop(doubled, shape=IMAGES, **BFLOAT16), loop(cnn, shape=IMAGES), "step 1", "in 0 (Conv2d)")


def test_routing_near_a_tie():
    many = partial(loop, shape=(512, 12))
    agree(many(Experts), many(partial(Experts, dense=True)))
    assert "near-kink" in agree(many(Experts, **BFLOAT16), many(Experts)).allowances
    with withheld("near-kink"):
        part(many(Experts, **BFLOAT16), many(Experts), "step")
    part(many(partial(Experts, detached=True), **BFLOAT16), many(Experts), "router.weight", "no gradient")


def test_pytorchs_own_half_precision_sums_are_not_the_runs_fault():
    def normalised():
        return nn.Sequential(nn.Linear(12, 4), nn.LayerNorm(4))

    runs = loop(normalised, shape=(4096, 12), **BFLOAT16), loop(normalised, shape=(4096, 12))
    assert "stock-half-sum" in agree(*runs).allowances
    with withheld("stock-half-sum"):
        part(*runs, "the gradient to 1.")


def test_running_statistics():
    def recomputed():
        model = cnn()
        model.forward = partial(checkpoint, model.forward, use_reentrant=False)
        return model

    images = partial(loop, shape=IMAGES)
    assert agree(images(partial(cnn, PlainNorm)), images(cnn)).checks["buffers"].margin < 1
    part(images(partial(cnn, partial(PlainNorm, correction=0))), images(cnn), "step 1: the value of 1.var")
    part(images(recomputed), images(cnn), "step 1: the value of 1.running_mean", "1.9 times")


def test_an_average_of_the_weights():
    def averaging(decay):
        def after(model, _):
            rule = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
            return partial(
                torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rule).update_parameters, model
            )

        return after

    agree(loop(Renamed, after=averaging(0.9)), loop(after=averaging(0.9)))
    part(loop(after=averaging(0.99)), loop(after=averaging(0.9)), "step 2: the value of module.0.weight")


def test_an_adapter_on_frozen_weights():
    agree(loop(partial(Adapted, merged=True), ADAM), loop(Adapted, ADAM))
    part(loop(partial(Adapted, scale=1), ADAM), loop(Adapted, ADAM), "step 1", "up.weight", "1/2 times")


def test_other_names_are_paired_and_both_are_shown():
    part(loop(partial(Renamed, 1.01)), loop(), "head.weight differs from the reference's (4.weight)")


def test_ones_and_zeros_are_paired_as_the_forward_reads_them():
    class Normalised(nn.Module):
        def __init__(self, first, second):
            super().__init__()
            self.layers, self.order = mlp(), (first, second)
            for name in sorted(self.order):
                self.add_module(name, nn.LayerNorm(12))

        def forward(self, x):
            first, second = map(self.get_submodule, self.order)
            return self.layers(second(first(x).tanh()))

    agree(loop(partial(Normalised, "b", "a")), loop(partial(Normalised, "c", "d")))


def test_a_fused_recurrent_kernel_as_the_reference():
    class Recurrent(nn.Module):
        def __init__(self, gain=1.0):
            super().__init__()
            self.lstm, self.gain = nn.LSTM(12, 4, batch_first=True), gain

        def forward(self, x):
            return self.lstm(x * self.gain)[0][:, -1]

    sequences = partial(loop, shape=(4, 6, 12))
    agree(sequences(lambda: Recurrent().double()), sequences(Recurrent))
    part(sequences(partial(Recurrent, 1.001)), sequences(Recurrent), "step 1", "lstm.")


def test_data_parallel_on_either_side():
    def parallel(make):
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        return nn.parallel.DistributedDataParallel(make())

    agree(loop(partial(parallel, Renamed), **BFLOAT16), loop(partial(parallel, mlp)))
    part(loop(partial(parallel, partial(mlp, nn.SiLU))), loop(), "to 4.weight", "in 1 (SiLU)")
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("broadcasts", [False, True])
def test_replicas_in_one_process(broadcasts):
    def train(divisor):
        models = [first := mlp(), copy.deepcopy(first)]
        optimizers = [ADAM(model.parameters()) for model in models[: 1 if broadcasts else 2]]
        pairs = list(zip(*(model.parameters() for model in models)))
        for x, y in batches():
            for model, some, labels in zip(models, x.chunk(2), y.chunk(2)):
                model.zero_grad()
                loss_of(model, some, labels).backward()
            for p, other in pairs:
                p.grad.add_(other.grad).div_(divisor)
                other.grad = other.grad if broadcasts else p.grad.clone()
            for optimizer in optimizers:
                optimizer.step()
            if broadcasts:
                models[1].load_state_dict(first.state_dict())

    agree(partial(train, 2), loop(optimizer=ADAM))
    part(partial(train, 1), loop(optimizer=ADAM), "step 1", "2 times")


def test_it_is_the_compiled_code_that_is_compared():
    def miscompiling(graph, _):
        return lambda *inputs: [output * 1.01 for output in graph(*inputs)]

    part(loop(lambda: torch.compile(mlp(), backend=miscompiling)), loop(), "step 1: the gradient to 4.weight")
    images = partial(loop, shape=IMAGES)
    agree(images(lambda: torch.compile(cnn(), backend="aot_eager")), images(cnn))
