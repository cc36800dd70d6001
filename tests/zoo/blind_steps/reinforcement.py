"""Policy-gradient, value and preference losses."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.distributions import Categorical, Normal

from .common import faulty, mlp, sound, update


class ClippedSurrogate(Function):
    @staticmethod
    def forward(ctx, log_ratio, advantage):
        ratio = log_ratio.exp()
        plain, clipped = ratio * advantage, ratio.clamp(0.8, 1.2) * advantage
        ctx.save_for_backward(ratio, advantage, plain <= clipped)
        return torch.minimum(plain, clipped)

    @staticmethod
    def backward(ctx, grad):
        ratio, advantage, unclipped = ctx.saved_tensors
        return grad * unclipped * ratio * advantage, grad * ratio.where(unclipped, ratio.clamp(0.8, 1.2))


class ClippedSurrogateNoRatio(ClippedSurrogate):
    @staticmethod
    def backward(ctx, grad):
        ratio, advantage, unclipped = ctx.saved_tensors
        return grad * unclipped * advantage, grad * ratio.where(unclipped, ratio.clamp(0.8, 1.2))


def ppo(op):
    model = nn.ModuleDict({"actor": mlp(4, 8, 3, nn.Tanh), "critic": mlp(4, 8, 1, nn.Tanh)})
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4, eps=1e-5)
    states, returns = torch.randn(12, 4), torch.randn(12)
    with torch.no_grad():
        behaviour = Categorical(logits=model.actor(states))
        actions = behaviour.sample()
        old_log_prob, advantage = behaviour.log_prob(actions), returns - model.critic(states)[:, 0]

    def step():
        policy = Categorical(logits=model.actor(states))
        normalized = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = op.apply(policy.log_prob(actions) - old_log_prob, normalized).mean()
        value_loss = F.mse_loss(model.critic(states)[:, 0], returns)
        return update(0.5 * value_loss - gain - 0.01 * policy.entropy().mean(), model, optimizer, 0.5)

    return model, step


class Huber(Function):
    @staticmethod
    def forward(ctx, error):
        ctx.save_for_backward(error)
        return torch.where(error.abs() <= 1, 0.5 * error.square(), error.abs() - 0.5)

    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        return grad * torch.where(error.abs() <= 1, error, error.sign())


class HuberUnsignedTail(Huber):
    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        return grad * torch.where(error.abs() <= 1, error, 1.0)


def dqn(op):
    model = mlp(4, 12, 3)
    target = copy.deepcopy(model)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=2.5e-4, momentum=0.95, centered=True)
    states, actions = 0.5 * torch.randn(10, 4), torch.randint(3, (10, 1))
    following, rewards = states + 0.1 * torch.randn(10, 4), torch.full((10,), -0.01)

    def step():
        with torch.no_grad():
            wanted = rewards + 0.99 * target(following).amax(1)
        error = model(states).gather(1, actions)[:, 0] - wanted
        return update(op.apply(error).mean(), model, optimizer, 10.0)

    return model, step


def sac_actor():
    model = nn.ModuleDict({"actor": mlp(4, 8, 4), "q1": mlp(6, 8, 1), "q2": mlp(6, 8, 1)})
    model.log_alpha = nn.Parameter(torch.zeros(()))
    actor_optimizer = torch.optim.Adam(model.actor.parameters(), lr=3e-4)
    alpha_optimizer = torch.optim.Adam([model.log_alpha], lr=3e-4)
    states = torch.randn(8, 4)

    def step():
        mean, log_std = model.actor(states).chunk(2, 1)
        policy = Normal(mean, log_std.clamp(-5, 2).exp())
        raw = policy.rsample()
        log_prob = (policy.log_prob(raw) - torch.log(1 - raw.tanh().square() + 1e-6)).sum(1, keepdim=True)
        pair = torch.cat([states, raw.tanh()], 1)
        loss = model.log_alpha.exp().item() * log_prob - torch.min(model.q1(pair), model.q2(pair))
        logged = update(loss.mean(), model.actor, actor_optimizer)
        alpha_optimizer.zero_grad()
        (-model.log_alpha * (log_prob.detach() - 2)).mean().backward()
        alpha_optimizer.step()
        return logged

    return model, step


def dpo():
    model = nn.Sequential(nn.Embedding(12, 8), nn.RMSNorm(8), nn.Linear(8, 12))
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-4)
    tokens = torch.randint(12, (6, 5))

    def score(network):
        return network(tokens[:, :-1]).log_softmax(-1).gather(2, tokens[:, 1:, None]).sum((1, 2))

    def step():
        chosen, rejected = (score(model) - score(reference)).chunk(2)
        return update(-F.logsigmoid(0.1 * (chosen - rejected)).mean(), model, optimizer)

    return model, step


ENTRIES = [
    sound("ppo_fused", "The surrogate's backward is exact at any ratio.", ppo, ClippedSurrogate),
    faulty(
        "ppo_no_ratio",
        "The backward omits the probability ratio, which is 1 in a rollout's first update.",
        ppo,
        ClippedSurrogateNoRatio,
    ),
    sound("dqn_huber", "The Huber backward is exact on all three pieces.", dqn, Huber),
    faulty(
        "dqn_huber_unsigned_tail",
        "The gradient has the wrong sign for errors below -1, and this batch has none.",
        dqn,
        HuberUnsignedTail,
    ),
    sound("sac_actor", "Stock actor and temperature updates for a squashed Gaussian policy.", sac_actor),
    sound("dpo", "A stock preference loss while the policy still equals its reference.", dpo),
]
