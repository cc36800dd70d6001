"""A function whose meaning depends on its dtype, as through `finfo(x.dtype).eps`, must keep that meaning in
float64."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_FINFO, _RMS_NORM = torch.finfo, torch.rms_norm


class DtypeConstants:
    def __init__(self) -> None:
        # The dtypes whose limits a run in the example's own dtypes looked up, in order.
        self.asked: list[torch.dtype] = []

    def recording(self) -> AbstractContextManager[None]:
        def record(dtype: torch.dtype) -> torch.dtype:
            self.asked.append(dtype)
            return dtype

        return _looking_up(record)

    def replaying(self) -> AbstractContextManager[None]:
        answers = itertools.cycle(self.asked)
        return _looking_up(lambda _: next(answers))


@contextmanager
def _looking_up(dtype_for: Callable[[torch.dtype], torch.dtype]) -> Iterator[None]:
    def finfo(type: torch.dtype | None = None) -> Any:
        return _FINFO(dtype_for(type or torch.get_default_dtype()))

    def rms_norm(input: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        # The default is the epsilon of the dtype that it computes in.
        eps = finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
        return _RMS_NORM(input, normalized_shape, weight, eps)

    before = torch.finfo, torch.rms_norm
    vars(torch).update(finfo=finfo, rms_norm=rms_norm)
    try:
        yield
    finally:
        vars(torch).update(finfo=before[0], rms_norm=before[1])
