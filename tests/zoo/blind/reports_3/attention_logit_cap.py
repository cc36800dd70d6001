import torch

from .common import attend, band, qkv

SOURCE = "https://github.com/sgl-project/sglang/issues/33915"
DESCRIPTION = "The soft cap on logits is fixed at planning time, so a cap passed at run time has no effect."


class Plan:
    def __init__(self, logit_cap=0.0):
        self.logit_cap = logit_cap

    def run(self, q, k, v, causal, logit_cap=None):
        return attend(q, k, v, band(q, k, right=0 if causal else None), self.logit_cap)


def reference(q, k, v, causal=True, logit_cap=0.0):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if logit_cap > 0:
        scores = (scores / logit_cap).tanh() * logit_cap
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


def faulty(q, k, v, causal=True, logit_cap=0.0):
    return Plan().run(q, k, v, causal, logit_cap)


def fixed(q, k, v, causal=True, logit_cap=0.0):
    return Plan(logit_cap).run(q, k, v, causal)


def example():
    return qkv(), {}


def trigger():
    return qkv(scale=3.0), {"logit_cap": 10.0}
