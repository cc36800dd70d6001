"""Steps are found, and updates judged, however the loop is written."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from tests.comparing.loops import ADAM, SGD, Renamed, agree, batches, by_hand, loop, mlp, part, unproved

pytestmark = pytest.mark.slow


def in_place(lr):
    def update(parameters, loss):
        loss().backward()
        with torch.no_grad():
            for p in parameters:
                p -= lr * p.grad
                p.grad = None

    return by_hand(update)


def rebinding_data(lr):
    def update(parameters, loss):
        loss().backward()
        for p in parameters:
            p.data = p.data - lr * p.grad
            p.grad.zero_()

    return by_hand(update)


def in_grad_mode(lr):
    def update(parameters, loss):
        loss().backward()
        for p in parameters:
            p.data.copy_(p - lr * p.grad)
            p.grad = None

    return by_hand(update)


def without_dot_grad(lr):
    def update(parameters, loss):
        for p, gradient in zip(parameters, torch.autograd.grad(loss(), parameters)):
            p.data.sub_(gradient, alpha=lr)

    return by_hand(update)


def in_the_backward(lr):
    def prepare(parameters):
        for p in parameters:
            own = optim.SGD([p], lr)
            p.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())

    return by_hand(lambda _, loss: loss().backward(), prepare)


def with_closures(lr):
    def update(parameters, loss):
        (optimizer := optim.SGD(parameters, lr)).zero_grad()
        optimizer.step(lambda: loss().backward())

    return by_hand(update)


def with_two_optimizers(lr):
    def update(parameters, loss):
        loss().backward()
        for optimizer in (optim.SGD(parameters[:2], lr), optim.SGD(parameters[2:], lr, foreach=True)):
            optimizer.step()
            optimizer.zero_grad()

    return by_hand(update)


def in_a_flat_buffer(lr):
    def optimizer(parameters):
        flat = nn.utils.parameters_to_vector(parameters).detach().requires_grad_()
        flat.grad, sizes = torch.zeros_like(flat), [p.numel() for p in parameters]
        for p, data, gradient in zip(parameters, flat.data.split(sizes), flat.grad.split(sizes)):
            p.data, p.grad = data.view_as(p), gradient.view_as(p)
        made = optim.SGD([flat], lr)
        made.zero_grad = flat.grad.zero_
        return made

    return loop(optimizer=optimizer)


@pytest.mark.parametrize(
    "style",
    [
        in_place,
        rebinding_data,
        in_grad_mode,
        without_dot_grad,
        in_the_backward,
        with_closures,
        with_two_optimizers,
        in_a_flat_buffer,
    ],
)
def test_any_loop_may_be_the_run_or_the_reference(style):
    agree(style(0.05), loop(Renamed))
    agree(loop(Renamed, autocast=torch.bfloat16), style(0.05))
    part(style(0.051), loop(), "step 1: the update of", "1.02 times")


def test_a_gradient_that_shows_only_in_its_update_is_still_located():
    words = part(without_dot_grad(0.05), loop(partial(mlp, nn.SiLU)), "the update of", "in 1 (ReLU)")
    assert "the gradients agree" not in words


class Compensated(optim.Optimizer):
    """SGD for half-precision parameters, with a float32 copy or with Kahan's remainder."""

    def __init__(self, parameters, kahan):
        super().__init__(parameters, {"kahan": kahan})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if self.defaults["kahan"]:
                remainder, old = self.state[p].setdefault("remainder", torch.zeros_like(p)), p.clone()
                p.add_(remainder.sub_(p.grad, alpha=1e-3))
                remainder.add_(old - p)
            else:
                p.copy_(self.state[p].setdefault("copy", p.float()).sub_(p.grad, alpha=1e-3))


def narrow():
    return mlp().bfloat16()


@pytest.mark.parametrize("kahan", [False, True])
def test_an_optimizer_may_keep_what_bfloat16_loses(kahan):
    plain = partial(optim.SGD, lr=1e-3)
    agree(loop(narrow, partial(Compensated, kahan=kahan)), loop(optimizer=plain))
    part(loop(narrow, plain), loop(narrow, partial(Compensated, kahan=False)), "step 1", "lost to rounding")


def test_stochastic_rounding_is_no_failure():
    class Stochastic(optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                bits = p.float().sub(p.grad, alpha=1e-3).view(torch.int32)
                p.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32))

    unproved("rounded at random", loop(narrow, Stochastic), loop(optimizer=partial(optim.SGD, lr=1e-3)))


def test_bfloat16_weights_pass_if_their_updates_are_large_enough():
    assert agree(loop(narrow, ADAM), loop(optimizer=ADAM)).dtype == "bfloat16"


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling(fused):
    scaled = {"optimizer": partial(ADAM, fused=fused), "autocast": torch.float16, "scale": 1024.0}
    assert agree(loop(**scaled), loop(optimizer=ADAM)).dtype == "float16"
    agree(loop(optimizer=ADAM), loop(**scaled))
    part(loop(**scaled, clip=0.1, unscale=False), loop(optimizer=ADAM, clip=0.1), "step 1", "0.00097")
    unproved("GradScaler skips", loop(**scaled | {"scale": 2.0**21}, count=20), loop(optimizer=ADAM))


def test_gradients_that_underflow_need_loss_scaling():
    def train(half, scaled):
        model = mlp(nn.Tanh)
        optimizer, scaler = ADAM(model.parameters()), torch.amp.GradScaler("cpu", 2.0**24, enabled=scaled)
        for x, _ in batches():
            with torch.autocast("cpu", torch.float16, enabled=half):
                loss = model(x).float().square().mean() * 1e-6
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    agree(partial(train, True, True), partial(train, False, False), steps=1)
    part(partial(train, True, False), partial(train, False, False), "step 1", "all zeros")


def test_an_optimizer_may_clip_the_gradients_itself():
    class Clipping(optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            super().step()

    agree(loop(optimizer=partial(Clipping, lr=0.05)), loop(clip=0.1))
    part(loop(), loop(clip=0.1), "step 1", "summed, scaled or clipped")


def test_a_schedule_that_is_a_step_ahead():
    def warming(start):
        return lambda _, optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda at: at and at + start).step

    agree(loop(Renamed, after=warming(0)), loop(after=warming(0)))
    part(loop(after=warming(1)), loop(after=warming(0)), "step 2: the update", "2 times")
    unproved("the updates of", loop(after=warming(0)), loop(after=warming(0)), steps=1)


@pytest.mark.parametrize("setting", [{"weight_decay": 0.0}, {"eps": 1e-6}, {"betas": (0.9, 0.99)}])
def test_a_setting_of_adam(setting):
    part(
        loop(optimizer=partial(optim.AdamW, **setting)), loop(optimizer=optim.AdamW), "the update of 0.weight"
    )


def test_a_parameter_that_only_one_run_trains():
    def frozen():
        (model := mlp())[2].requires_grad_(False)
        return model

    agree(loop(frozen, clip=0.1), loop(frozen, lambda given: SGD(given[:2] + given[4:]), clip=0.1))
    part(loop(frozen, clip=0.1), loop(clip=0.1), "2.weight", "frozen")
    part(loop(), loop(frozen), "2.weight", "the reference does not train it")
    part(loop(optimizer=lambda given: SGD(given[:2] + given[4:])), loop(), "2.weight", "in no optimizer")


def test_a_gans_step_has_both_of_its_updates():
    def train(lr, detaches):
        generator, critic = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12)), mlp()
        first, second = ADAM(critic.parameters()), ADAM(generator.parameters(), lr=lr)
        for x, _ in batches():
            with torch.set_grad_enabled(detaches):
                fake = generator(x.flip(1)).detach()
            first.zero_grad()
            (functional.softplus(critic(fake)) + functional.softplus(-critic(x))).mean().backward()
            first.step()
            second.zero_grad()
            functional.softplus(-critic(generator(x))).mean().backward()
            second.step()

    agree(partial(train, 0.05, False), partial(train, 0.05, True))
    part(partial(train, 0.1, True), partial(train, 0.05, True), "step 1: the update of 0.weight", steps=1)


def test_an_optimizer_alone_on_made_up_gradients():
    def train(**settings):
        optimizer = optim.Adam([weight := nn.Parameter(torch.randn(8))], **settings)
        while True:
            weight.grad = torch.randn(8)
            optimizer.step()

    agree(partial(train, fused=True), train)
    part(partial(train, betas=(0.8, 0.999)), train, "step 2: the update of parameter 0")
