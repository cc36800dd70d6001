"""A torch function's tangents or gradients, as a function that can be differentiated again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from harness import torch_private

Tensors = Sequence[torch.Tensor]


def tangents_of(
    function: Callable[[Tensors], list[Any]], inputs: Tensors, tangents: Tensors, nests: bool
) -> list[torch.Tensor]:
    """Only torch.func `nests` forward modes, and only dual tensors reach a Function that takes `ctx`."""

    def floating(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return [
            y if torch.is_tensor(y) and y.dtype.is_floating_point | y.is_complex() else torch.zeros(())
            for y in function(tensors)
        ]

    if nests or torch_private.functorch_is_active():
        return list(torch.func.jvp(floating, tuple(x.clone() for x in inputs), tuple(tangents))[1])
    with forward_ad.dual_level():
        pairs = list(map(forward_ad.unpack_dual, floating(*map(forward_ad.make_dual, inputs, tangents))))
    if all(tangent is None for _, tangent in pairs):
        raise NotImplementedError("no output carries a tangent")
    return [torch.zeros_like(y) if tangent is None else tangent.clone() for y, tangent in pairs]
