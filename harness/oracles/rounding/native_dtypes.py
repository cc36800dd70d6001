"""The dtype that each intermediate result of a torch reference has, when it runs as it is written."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from harness.model.call import Call
from harness.model.dtypes import FLOAT32_ROUNDOFF, DType, dtype_of
from harness.oracles.protocol import Oracle
from harness.oracles.torch_modes import WIDER, is_inexact, op_name, tensors_in
from harness.torch_private import Mode

_ROUNDOFFS = {dtype: torch.finfo(dtype).eps / 2 for dtype in WIDER}
_UNIFORM: WeakKeyDictionary[Oracle, set[tuple[DType, ...]]] = WeakKeyDictionary()
Key = tuple[str, tuple[int, ...], int]


@dataclass
class Native:
    """One result. Float64 counts as exact, and so do 8-bit floats, which the reference really rounds to."""

    dtype: torch.dtype
    # The narrower dtype that it was then cast to, with a loss. A float64 run does not show that cast.
    narrowed: torch.dtype | None = None

    @property
    def roundoff(self) -> float:
        return _ROUNDOFFS.get(self.narrowed or self.dtype, 0.0)


class Keys:
    """Names a result so that it is found again in a run of other dtypes, whose casts differ."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, tuple[int, ...]]] = Counter()

    def next(self, name: str, result: torch.Tensor) -> Key:
        kind = name, tuple(result.shape)
        self._seen[kind] += 1
        return (*kind, self._seen[kind])


def memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and all its views."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def is_cast(name: str, args: Sequence[Any]) -> bool:
    return name == "_to_copy" and is_inexact(args[0])


class NativeDtypes(Mode):
    """Watches one forward."""

    def __init__(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        super().__init__()
        self.given = [dtype.roundoff for dtype in inputs]
        self.cotangents = [0.0 if dtype.quantised else dtype.roundoff for dtype in outputs]
        self.inputs: list[Native] = []
        self.results: dict[Key, Native] = {}
        self._keys = Keys()
        self._by_memory: dict[int, Native] = {}

    def starting_from(self, tensors: Sequence[torch.Tensor]) -> "NativeDtypes":
        self.inputs = [Native(each.dtype) for each in tensors]
        self._by_memory = dict(zip(map(memory_of, tensors), self.inputs))
        return self

    @property
    def roundoffs(self) -> set[float]:
        return {each.roundoff for each in (*self.inputs, *self.results.values())} - {0.0}

    def narrowed(self, position: int) -> float:
        """The roundoff of the dtype that an input is cast down to, if it is."""
        native = self.inputs[position]
        return native.roundoff if native.narrowed else 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), op_name(func)
        outputs = [] if getattr(func, "is_view", True) else list(filter(is_inexact, tensors_in(result)))
        if outputs and name in ("_to_copy", "copy") and is_inexact(source := args[name == "copy"]):
            self._note_cast(source, outputs[0])
        if outputs and not is_cast(name, args):
            native = self.results[self._keys.next(name, outputs[0])] = Native(outputs[0].dtype)
            self._by_memory.update((memory_of(each), native) for each in outputs)
        return result

    def _note_cast(self, source: torch.Tensor, target: torch.Tensor) -> None:
        native = self._by_memory.get(memory_of(source))
        if native is None:
            self._by_memory.pop(memory_of(target), None)
            return
        self._by_memory[memory_of(target)] = native
        if _ROUNDOFFS.get(target.dtype, 0.0) > native.roundoff and bool((target != source).any()):
            native.narrowed = target.dtype


def native_dtypes(oracle: Oracle, call: Call, outputs: Sequence[DType]) -> NativeDtypes | None:
    """None if there is nothing to tell apart: the reference is not torch's, or has one dtype throughout."""
    inputs = [dtype_of(array) for array in call.arrays]
    signature, uniform = (*inputs, *outputs), _UNIFORM.setdefault(oracle, set())
    native = NativeDtypes(inputs, outputs)
    if signature in uniform or not oracle.run_natively(call, native.starting_from):
        return None
    roundoffs = {dtype.roundoff for dtype in signature} - {0.0}
    # In half precision, what depends on no input is still told apart.
    if len(roundoffs | native.roundoffs) == 1 and max(roundoffs, default=1.0) <= FLOAT32_ROUNDOFF:
        uniform.add(signature)
        return None
    return native
