"""Optimizer steps and modules whose state moves on with every call."""

import torch
from torch import nn

from tests.modules.entries import found_by, rows, sound
from tests.zoo.entries import custom


def adam(correction):
    @torch.no_grad()
    def step(p, g, m, v, t):
        t += 1
        m.lerp_(g, 0.1)
        v.lerp_(g * g, 0.01)
        p -= 0.1 * m / correction(0.9, int(t)) / ((v / correction(0.99, int(t))).sqrt() + 1e-6)

    return step


def adam_beside_plain(correction):
    state = torch.zeros(5, 6), torch.zeros(5, 6), torch.tensor(0)
    return adam(correction), adam(lambda beta, t: 1 - beta**t), rows(), rows(), *state


@sound(alone=False)
def adam_sums_its_correction():
    return adam_beside_plain(lambda beta, t: (1 - beta) * sum(beta**k for k in range(t)))


@found_by("later-state", alone=False)
def adam_corrects_every_step_as_the_first():
    return adam_beside_plain(lambda beta, t: 1 - beta)


def lookahead(pulls_back):
    @torch.no_grad()
    def step(p, g, state):
        state["step"] += 1
        p -= 0.1 * g
        if state["step"] % 6 == 0:
            state["slow"].lerp_(p, 0.5)
            p.copy_(state["slow"] if pulls_back else p)
        else:
            state["slow"] += 0

    return step


def lookahead_beside_plain(step):
    return step, lookahead(True), (p := rows()), rows(), {"step": 0, "slow": p.clone()}


@found_by("later-state", alone=False)
def lookahead_never_pulls_back():
    return lookahead_beside_plain(lookahead(False))


@sound(alone=False)
def lookahead_pulls_back():
    return lookahead_beside_plain(lambda p, g, state: lookahead(True)(p, g.clone(), state))


class Average(nn.Module):
    """It subtracts a running mean, whose rate depends on the count of calls."""

    def __init__(self, rate, registered=True):
        super().__init__()
        self.rate, self.calls = rate, 0
        self.register_buffer("mean", torch.zeros(6))
        if registered:
            del self.calls
            self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.mean += self.rate(int(self.calls)) * (x.detach().mean(0) - self.mean)
        return x - self.mean


def cumulative(calls):
    return 1 / calls


@found_by("later-state", alone=False)
def rate_halves_with_each_call():
    return Average(lambda calls: 2.0 ** (1 - calls)), Average(cumulative), rows()


@found_by("earlier-calls", alone=False)
def rate_halves_with_a_plain_counter():
    return Average(lambda calls: 2.0 ** (1 - calls), False), Average(cumulative, False), rows()


class Centred(Average):
    def forward(self, x):
        super().forward(x)
        return x.sin()


@sound
def cumulative_mean():
    return Centred(lambda calls: calls**-1), Centred(cumulative), rows()


@sound
def cumulative_mean_with_a_plain_counter():
    return Centred(lambda calls: calls**-1, False), Centred(cumulative, False), rows()


class WarmsUp(nn.Linear):
    def __init__(self, counter, ramp):
        super().__init__(6, 4)
        self.calls, self.ramp = counter, ramp

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.ramp(int(self.calls))


@sound
def counter_is_an_unregistered_tensor():
    return (
        WarmsUp(torch.tensor(0), lambda n: min(n, 4) / 4),
        WarmsUp(torch.tensor(0), lambda n: min(n / 4, 1)),
        rows(),
    )


@found_by("earlier-calls", alone=False)
def warm_up_never_ends():
    return WarmsUp(0, lambda n: n / 4), WarmsUp(0, lambda n: min(n / 4, 1)), rows()


class Decodes(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join, self.past = join, None

    def forward(self, x):
        keys = x if self.past is None else self.join([self.past, x])
        self.past = keys.detach()
        return (x @ keys.T).softmax(-1) @ keys


@sound
def keys_are_kept_in_an_attribute():
    return Decodes(torch.vstack), Decodes(torch.cat), rows()


class ActNorm(nn.Module):
    def __init__(self, subtract):
        super().__init__()
        self.subtract = subtract
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("shift", torch.zeros(6))

    def forward(self, x):
        if not self.ready:
            self.shift.copy_(x.detach().sum(0))
            self.ready.fill_(True)
        return self.subtract(x, self.shift)


@sound(alone=False)
def shift_is_taken_from_the_first_batch():
    return ActNorm(lambda x, shift: -shift + x), ActNorm(torch.sub), rows()


class Momentum:
    def __init__(self, correction):
        self.correction, self.steps, self.means = correction, 0, [torch.zeros(5, 6)]

    @torch.no_grad()
    def __call__(self, p, g):
        self.steps += 1
        p -= 0.1 * self.means[0].lerp_(g.to(self.means[0]), 0.1) / self.correction(self.steps)


@sound(alone=False)
def optimizer_is_an_object():
    return Momentum(lambda t: -(0.9**t - 1)), Momentum(lambda t: 1 - 0.9**t), rows(), rows()


@found_by("earlier-calls", alone=False)
def optimizer_object_corrects_linearly():
    return Momentum(lambda t: 0.1 * t), Momentum(lambda t: 1 - 0.9**t), rows(), rows()


def momentum_in_a_closure(dampening):
    state = {}

    @torch.no_grad()
    def step(p, g):
        state["mean"] = 0.9 * state["mean"] + (1 - dampening) * g if state else g.clone()
        p -= 0.1 * state["mean"]

    return step


@sound(alone=False)
def optimizer_is_a_closure():
    step = momentum_in_a_closure(0.5)
    return lambda p, g: step(p, g + 0), momentum_in_a_closure(0.5), rows(), rows()


@found_by("earlier-calls", alone=False)
def closure_ignores_its_dampening():
    return momentum_in_a_closure(0), momentum_in_a_closure(0.5), rows(), rows()


class MainGrad(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("main_grad", torch.zeros(6))

    def forward(self, x):
        def backward(g, x):
            self.write(self.main_grad, g.sum(0))
            return g

        return custom(torch.clone, backward)(x)


@found_by("accumulated", alone=False)
def backward_overwrites_what_it_should_add_to():
    return MainGrad(torch.Tensor.copy_), MainGrad(torch.Tensor.add_), rows()


@sound(alone=False)
def backward_adds_to_a_buffer():
    return MainGrad(lambda total, g: total.sub_(-g)), MainGrad(torch.Tensor.add_), rows()


@sound(alone=False)
def only_the_function_registers_its_counter():
    module = Centred(cumulative)
    module.register_buffer("calls", module.calls, persistent=False)
    return module, Centred(lambda calls: calls**-1, registered=False), rows()
