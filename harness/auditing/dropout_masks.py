"""The dropout mask of fused attention, which its kernel draws and never shows.

The forward is run again from the same random state, with equal scores and with values that are columns of the
identity. Its output is then the mask. Both the forward and the backward are judged under that mask.
"""

import zlib
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.adapters.randomness import RandomState, random_state_kept
from harness.auditing import draws, formulas
from harness.auditing.attention_formulas import heads_first, starts, visible
from harness.auditing.blocks import OpCall
from harness.auditing.op_verdicts import judge
from harness.auditing.reading import viewed
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.verdicts import Verdict, not_judged
from harness.model.dtypes import Array
from harness.model.failure import Failure
from harness.model.result import Outcome

_REMEMBERED = 1024


def hides_mask(schema: Schema, given: Given) -> bool:
    """Whether it is fused attention with a dropout mask that can be recovered."""
    has_dropout = schema.attention and schema.base in formulas.FORMULAS and given.get("dropout_p")
    return bool(has_dropout) and starts(given, "q") is None


class Forward:
    """All that decides a forward's mask. It holds none of the step's tensors."""

    def __init__(self, schema: Schema, given: Given) -> None:
        self._schema, self._device = schema, str(given["query"].device)
        self._given = {name: _blank(x) if torch.is_tensor(x) else x for name, x in given.items()}
        self._state = RandomState(self._device)

    def masks(self) -> tuple[Array, Array]:
        """Which weights are kept, and which a causal mask lets through at all."""
        given = {name: x().zero_() if isinstance(x, partial) else x for name, x in self._given.items()}
        base = self._schema.base
        value = heads_first(base, given["value"])
        length, width = value.shape[-2:]
        columns = []
        with random_state_kept([self._device]), torch.no_grad():
            for start in range(0, length, width):
                value.zero_()[..., start : start + width, :].diagonal(0, -2, -1).fill_(1)
                self._state.restore()
                args, kwargs = self._schema.arranged(given)
                columns.append(heads_first(base, self._schema.op(*args, **kwargs)[0] != 0).cpu())
        kept = torch.cat(columns, -1)[..., :length].numpy()
        return kept, np.broadcast_to(visible(base, given, *kept.shape[-2:]), kept.shape)


def _blank(tensor: torch.Tensor) -> "partial[torch.Tensor]":
    """What allocates a tensor of the same layout."""
    options: Given = {"dtype": tensor.dtype, "device": tensor.device}
    return partial(torch.empty_strided, tensor.shape, tensor.stride(), **options)


class Forwards:
    """A backward finds its forward by the output, which it is given, though maybe in other memory."""

    def __init__(self) -> None:
        self._by_output: dict[Hashable, Forward] = {}

    def add(self, forward: Forward, returned: Any) -> None:
        self._by_output[_digest(next(tensors_in(returned)))] = forward
        if len(self._by_output) > _REMEMBERED:
            del self._by_output[next(iter(self._by_output))]

    def of(self, schema: Schema, given: Given) -> Forward | None:
        """Before a forward or a backward runs."""
        return self._by_output.get(_digest(given["out"])) if "out" in given else Forward(schema, given)


def _digest(output: torch.Tensor) -> Hashable:
    return output.shape, zlib.crc32(viewed(output[..., 0].contiguous()).tobytes())


def verdict(call: OpCall, forward: Forward | None) -> Verdict:
    if forward is None:
        return not_judged("its dropout mask was drawn by a forward that the audit did not see")
    (kept, seen), given = forward.masks(), call.given
    if not call.schema.base.endswith("backward"):
        try:
            draws.require_mask(kept, 1 - given["dropout_p"], "attention weights are kept", telling=seen)
        except AssertionError as error:
            failure = Failure("its dropout mask is wrong", [str(error)])
            return Verdict(Outcome.failed(failure), "its properties")
    found = judge(replace(call, given=given | {formulas.KEPT: kept}))
    return found.remarking("the dropout mask is the one that its forward draws")
