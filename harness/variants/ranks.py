"""Whether code is meant for tensors of a higher rank than the example's, by what it does with them."""

from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from harness.judge.task import Task
from harness.oracles.native_run import NativeRun
from harness.variants import torch_contexts
from harness.variants.dimensions import Resizer
from harness.variants.validity import probing

# These take any axes after the channels.
_OF_CHANNELS = ("batch_norm", "group_norm", "instance_norm", "prelu")


class Ranks(NamedTuple):
    # The reference's answer is meant for stacked inputs, even if it does not keep them apart.
    stacked: bool = False
    # What the function is ready for: further leading axes, and further trailing ones.
    leading: bool = False
    trailing: bool = False


class _Uses(TorchFunctionMode):
    reads_rank = counts_from_the_end = makes_rows = flattens = has_channels = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        given = [*args[1:], *(kwargs or {}).values()]
        parts = [part for value in given for part in (value if type(value) is tuple else [value])]
        numbers = [part for part in parts if type(part) is int]
        self.reads_rank |= name in ("ndim", "dim")
        self.counts_from_the_end |= -2 in numbers
        self.makes_rows |= name in ("reshape", "view") and numbers[:-1] == [-1]
        self.flattens |= name == "flatten" or (name in ("reshape", "view") and numbers[2:] == [-1])
        self.has_channels |= name in _OF_CHANNELS
        return func(*args, **(kwargs or {}))


def ranks_meant(task: Task) -> Ranks:
    if not (task.oracle.independent and torch_contexts.can_look_inside(task)):
        return Ranks()
    small = Resizer(task, task.call).cut_down().with_wrt(())
    probing(task, small, NativeRun(task.fn, small).run, own := _Uses())
    task.oracle.run_natively(small, theirs := _Uses())
    return Ranks(
        stacked=theirs.reads_rank or (theirs.counts_from_the_end and own.counts_from_the_end),
        leading=own.reads_rank or own.counts_from_the_end or (own.makes_rows and theirs.makes_rows),
        trailing=theirs.reads_rank or (theirs.has_channels and (own.reads_rank or own.flattens)),
    )
