"""The dropout mask of fused attention, which its kernel draws and never shows.

The forward is run again from the same random state, with equal scores and with values that are columns of the
identity. Its output is then the mask. Both the forward and the backward are judged under that mask.
"""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness.adapters.randomness import random_state_kept
from harness.auditing import draws, formulas
from harness.auditing.blocks import Block
from harness.auditing.reading import viewed
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.state import RandomState
from harness.auditing.verdicts import OpCall, Verdict, not_judged
from harness.model.dtypes import Array
from harness.model.result import Outcome

_REMEMBERED = 1024


def hides_mask(schema: Schema, given: Given) -> bool:
    return "scaled_dot_product" in schema.base and bool(given.get("dropout_p"))


class Forward:
    """All that decides a forward's mask. It holds none of the step's tensors."""

    def __init__(self, schema: Schema, given: Given) -> None:
        self._schema, self._device = schema, str(given["query"].device)
        self._given = {
            name: _Layout.of(each) if torch.is_tensor(each) else each for name, each in given.items()
        }
        self._state = RandomState(self._device)

    def masks(self) -> tuple[Array, Array]:
        """Which weights are kept, and which a causal mask lets through at all."""
        given = {
            name: each.zeros() if isinstance(each, _Layout) else each for name, each in self._given.items()
        }
        length, width = given["value"].shape[-2:]
        columns = []
        with random_state_kept([self._device]), torch.no_grad():
            for start in range(0, length, width):
                given["value"].zero_()[..., start : start + width, :].diagonal(0, -2, -1).fill_(1)
                self._state.restore()
                args, kwargs = self._schema.arranged(given)
                columns.append((self._schema.op(*args, **kwargs)[0] != 0).cpu())
        kept = torch.cat(columns, -1)[..., :length].numpy()
        visible = np.tri(*kept.shape[-2:], dtype=np.bool_) | (not given.get("is_causal"))
        return kept, np.broadcast_to(visible, kept.shape)


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def zeros(self) -> torch.Tensor:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return torch.zeros(extent, dtype=self.dtype, device=self.device).as_strided(self.shape, self.strides)


class Forwards:
    """A backward finds its forward by the output, which it is given, though maybe in other memory."""

    def __init__(self) -> None:
        self._by_output: dict[Hashable, Forward] = {}

    def add(self, forward: Forward, returned: Any) -> None:
        self._by_output[_digest(next(tensors_in(returned)))] = forward
        if len(self._by_output) > _REMEMBERED:
            del self._by_output[next(iter(self._by_output))]

    def of_backward(self, given: Given) -> Forward | None:
        return self._by_output.get(_digest(given["out"]))


def _digest(output: torch.Tensor) -> Hashable:
    return output.shape, zlib.crc32(viewed(output[..., 0].contiguous()).tobytes())


def verdict(call: OpCall, forward: Forward | None) -> Verdict:
    if forward is None:
        return not_judged("its dropout mask was drawn by a forward that the audit did not see")
    (kept, visible), given = forward.masks(), call.whole.given
    if not call.schema.base.endswith("backward"):
        try:
            draws.require_mask(kept, 1 - given["dropout_p"], "attention weights are kept", telling=visible)
        except AssertionError as error:
            return Verdict(Outcome("failed", f"its dropout mask is wrong\n  {error}"), "its properties")
    found = replace(call, whole=Block(given | {formulas.KEPT: kept}, call.whole.outputs)).verdict()
    found.lines.append("the dropout mask is the one that its forward draws")
    return found
