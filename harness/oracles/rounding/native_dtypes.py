"""The dtype that each intermediate result of a torch reference has, when it runs as it is written."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.model.dtypes import FLOAT32_ROUNDOFF, DType
from harness.oracles.op_log import ROUNDOFFS, OpLog, TensorInfo, is_inexact, op_name

Key = tuple[str, tuple[int, ...], int]


@dataclass
class Native:
    """One result. Float64 counts as exact, and so do 8-bit floats, which the reference really rounds to."""

    dtype: torch.dtype
    # The narrower dtype that it was then cast to, with a loss. A float64 run does not show that cast.
    narrowed: torch.dtype | None = None

    @property
    def roundoff(self) -> float:
        return ROUNDOFFS.get(self.narrowed or self.dtype, 0.0)


class Keys:
    """Names a result so that it is found again in a run of other dtypes, whose casts differ."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, tuple[int, ...]]] = Counter()

    def next(self, name: str, result: torch.Tensor | TensorInfo) -> Key:
        kind = name, tuple(result.shape)
        self._seen[kind] += 1
        return (*kind, self._seen[kind])


def is_cast(name: str, args: Sequence[Any]) -> bool:
    return name == "_to_copy" and is_inexact(args[0])


def loses_bits(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """The note that an OpLog takes for NativeDtypes: whether a cast changes any element."""
    name = op_name(op)
    if name not in ("_to_copy", "copy") or not torch.is_tensor(source := args[name == "copy"]):
        return False
    dtype = args[0].dtype if name == "copy" else kwargs.get("dtype", source.dtype)
    narrows = is_inexact(source) and ROUNDOFFS.get(dtype, 0.0) > ROUNDOFFS.get(source.dtype, 0.0)
    return narrows and bool((source.to(dtype) != source).any())


class NativeDtypes:
    """From the log of one forward on `tensors`."""

    def __init__(
        self, log: OpLog, tensors: Sequence[TensorInfo], inputs: Sequence[DType], outputs: Sequence[DType]
    ) -> None:
        self.given = [dtype.roundoff for dtype in inputs]
        self.cotangents = [0.0 if dtype.quantised else dtype.roundoff for dtype in outputs]
        self.inputs = [Native(tensor.dtype) for tensor in tensors]
        self.results: dict[Key, Native] = {}
        self._ends = {dtype.roundoff for dtype in (*inputs, *outputs)} - {0.0}
        by_memory: dict[int, Native | None] = {t.memory: native for t, native in zip(tensors, self.inputs)}
        keys = Keys()
        for entry in log.entries:
            results = [] if getattr(entry.op, "is_view", True) else list(filter(is_inexact, entry.results))
            if not results:
                continue
            source = entry.args[entry.name == "copy"] if entry.name in ("_to_copy", "copy") else None
            native = by_memory.get(source.memory) if isinstance(source, TensorInfo) else None
            if native and entry.note and ROUNDOFFS[results[0].dtype] > native.roundoff:
                native.narrowed = results[0].dtype
            if not is_cast(entry.name, entry.args):
                native = self.results[keys.next(entry.name, results[0])] = Native(results[0].dtype)
            by_memory.update((result.memory, native) for result in results)

    @property
    def roundoffs(self) -> set[float]:
        return {native.roundoff for native in (*self.inputs, *self.results.values())} - {0.0}

    @property
    def is_uniform(self) -> bool:
        """Whether there is nothing to tell apart. In half precision, what depends on no input still is."""
        return len(self._ends | self.roundoffs) == 1 and max(self._ends, default=1.0) <= FLOAT32_ROUNDOFF
