"""A function that looks up its dtype's limits, as in `finfo(x.dtype).eps`, must get the same in float64.

So in that run, `x.dtype` answers as it did in the example's own dtypes. This works however `finfo` was
imported, and changes nothing outside the thread.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.oracles.op_log import WIDER, PythonCalls

# Where a dtype was asked for: the function and the instruction.
Site = tuple[CodeType | None, int]
_DEFAULT_EPSILON: Site = (None, 0)
_DTYPE: Any = torch.Tensor.dtype.__get__  # type: ignore[attr-defined]
_RMS_NORMS = (torch.rms_norm, torch.nn.functional.rms_norm)
_TO_RAW_MEMORY = ("data_ptr", "numpy", "__array__", "__dlpack__")


class DtypeQueries:
    def __init__(self) -> None:
        # Each site's answers in order. It is empty for a function that looks up no limits.
        self._answers: dict[Site, list[torch.dtype]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around a run in the example's own dtypes."""
        answers: dict[Site, list[torch.dtype]] = defaultdict(list)

        def record(site: Site, dtype: torch.dtype) -> torch.dtype:
            answers[site].append(dtype)
            return dtype

        with PythonCalls().recording() as calls, _Answering(record) as mode:
            yield
        users = {code for code, names in calls.functions.items() if _names_finfo(code, names)}
        # A dtype may be handed on to `finfo` from anywhere. But a raw kernel must be told the truth.
        anywhere = bool(users) and not mode.saw_raw_memory
        self._answers = {site: own for site, own in answers.items() if anywhere or site[0] in (None, *users)}

    def replaying(self) -> AbstractContextManager[Any]:
        answers = {site: itertools.cycle(dtypes) for site, dtypes in self._answers.items()}

        def replay(site: Site, dtype: torch.dtype) -> torch.dtype:
            own = next(answers[site]) if site in answers else dtype
            return own if WIDER.get(own) == dtype else dtype

        return _Answering(replay) if answers else nullcontext()


class _Answering(TorchFunctionMode):
    def __init__(self, answer: Callable[[Site, torch.dtype], torch.dtype]) -> None:
        self._answer = answer
        self.saw_raw_memory = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, caller = kwargs or {}, sys._getframe(1)
        self.saw_raw_memory |= getattr(func, "__name__", "") in _TO_RAW_MEMORY
        if func == _DTYPE and not _is_ours(caller.f_globals):
            return self._answer((caller.f_code, caller.f_lasti), func(*args))
        if func in _RMS_NORMS and args and (args[3] if args[3:] else kwargs.get("eps")) is None:
            # The default is the epsilon of the dtype that it computes in.
            dtype = self._answer(_DEFAULT_EPSILON, torch.promote_types(args[0].dtype, torch.float32))
            return func(*args[:3], **kwargs | {"eps": torch.finfo(dtype).eps})
        return func(*args, **kwargs)


def _is_ours(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith("harness.")


def _names_finfo(code: CodeType, names: dict[str, Any]) -> bool:
    if code.co_name == "<module>" or _is_ours(names):
        return False
    return any(name == "finfo" or names.get(name) is torch.finfo for name in code.co_names + code.co_freevars)
