"""Inductor's random numbers, for the eager code to use in place of its own.

Inductor draws one seed for each random op from the global generator, in the order of the ops, and makes the
op's numbers from that seed. A compiled function of one op gives the same numbers from the same seed.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from harness import torch_private
from harness.auditing.schemas import Given, Schema, schema_of

_KINDS = {
    **dict.fromkeys(("bernoulli", "native_dropout", "rand", "rand_like"), "rand"),
    **dict.fromkeys(("randn", "randn_like"), "randn"),
}


class Draw(NamedTuple):
    kind: str
    size: int


def draw_of(schema: Schema, given: Given) -> Draw | None:
    if schema.base not in _KINDS or given.get("generator") is not None or given.get("train") is False:
        return None
    like = given.get("self", given.get("input"))
    return Draw(_KINDS[schema.base], math.prod(given["size"] if like is None else like.shape))


def are_seeds(schema: Schema, given: Given) -> bool:
    return schema.base == "randint" and given.get("high") == 2**63 - 1 and "out" in given


def numbers(seeds: Sequence[torch.Tensor], draws: Sequence[Draw]) -> list[torch.Tensor]:
    """Flat, in the order of each tensor's memory."""
    singly = [seed.clone() for group in seeds for seed in group.unbind()]
    with torch_private.dynamo_config.patch(recompile_limit=64):
        return [
            _generator(draw.kind)(seed, torch.empty(max(draw.size, 2)))[: draw.size]
            for seed, draw in zip(singly, draws)
        ]


@cache
def _generator(kind: str) -> Callable[..., torch.Tensor]:
    random = torch_private.inductor_random
    return torch.compile(lambda seed, like: random([like.shape[0]], seed, kind), dynamic=True)


class Drawing(torch_private.Mode):
    """Random ops take the given numbers, in order."""

    def __init__(self, drawn: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._drawn = iter(drawn)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(func) if isinstance(func, torch_private.OpOverload) else None
        given: Given = schema.defaults | schema.given(args, kwargs) if schema else {}
        if schema is None or not draw_of(schema, given):
            return func(*args, **kwargs)
        like: Any = given.get("self", given.get("input"))
        with torch_private.DisableTorchDispatch():
            flat = next(self._drawn)
            strides = torch.empty_like(like, device="meta").stride() if like is not None else None
            values = flat.view(given["size"]) if like is None else flat.as_strided(like.shape, strides)  # type: ignore[arg-type]
            if schema.base == "native_dropout":
                kept = (values > given["p"]).to(like.device)
            elif schema.base == "bernoulli":
                # Dropout on the CPU asks for what it keeps, and Inductor drops what is below p.
                return like.copy_(values > 1 - given["p"]) if schema.written else (values < like).to(like)
            else:
                dtype = given.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
                return values.to(given.get("device") or values.device, dtype, copy=True)
        return like * kept * (1 / (1 - given["p"])), kept
