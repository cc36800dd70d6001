"""What the reference does with each integer input, read from the ops that it runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.judge.task import Task
from harness.model.call import Call
from harness.oracles.op_log import ALLOCATING, MOVING, Entry, OpLog, TensorInfo, is_inexact
from harness.variants.arguments import plain_arguments, unpinned
from harness.variants.contract import example_contract
from harness.variants.resizing import partition_in

USUAL_IGNORED_LABEL = -100
# These raise for an index that is out of range. Others, such as ctc_loss, read and write wherever it points.
_CHECKING = frozenset(
    """embedding index index_put _index_put_impl index_select index_add index_copy index_fill index_reduce
    gather scatter scatter_add scatter_reduce take put nll_loss_forward nll_loss2d_forward multi_margin_loss
    multilabel_margin_loss_forward bincount repeat_interleave""".split()
)
# With the pointwise ops, these take an integer as a number and nothing more.
_ARITHMETIC = frozenset(
    """sum cumsum cumprod prod max min amax amin aminmax cummax cummin argmax argmin any all mm bmm mv dot
    sort topk median _unique2 unique_consecutive searchsorted bucketize nonzero isin equal floor_divide
    __lshift__ __rshift__ __and__ __or__ _int_mm""".split()
)
_COMPARING = frozenset("eq ne lt le gt ge".split())
_TO_PYTHON = frozenset("tolist numpy __array__ item __int__ __index__".split())


@dataclass
class Role:
    # The values that the reference singles out, also by comparing with them.
    labels: set[int] = field(default_factory=set)
    # Those that an op is told to ignore, such as an `ignore_index` of 255.
    ignored: set[int] = field(default_factory=set)
    # Those that an op forbids without checking: the blank of a CTC loss.
    forbidden: set[int] = field(default_factory=set)
    # Whether it is seen to be used in a way that no value can crash; and also in some other way.
    harmless: bool = False
    unknown: bool = False
    # Whether it goes to Python or NumPy, where no op shows what is done with it.
    opaque: bool = False
    indexes: bool = False
    # The names of the ops that made it `unknown`.
    unknown_ops: set[str] = field(default_factory=set)

    @property
    def is_unchecked(self) -> bool:
        """Whether a value out of range might crash the process, and not raise."""
        return self.unknown or not (self.harmless or self.opaque)

    @property
    def is_data(self) -> bool:
        """Whether it is only computed with, and is no index, label or length."""
        return not (self.is_unchecked or self.opaque or self.indexes)


class _PythonUses(TorchFunctionMode):
    """Logs the calls that hand a tensor's values to Python or to a raw kernel, as they dispatch no op."""

    def __init__(self, log: OpLog) -> None:
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in (*_TO_PYTHON, "data_ptr"):
            self._log.add(func, args[:1], {})
        return func(*args, **(kwargs or {}))


def _read_roles(log: OpLog, inputs: Sequence[TensorInfo]) -> dict[int, Role]:
    """Follows each integer input through the integer tensors that are computed from it."""
    roles: dict[int, Role] = defaultdict(Role)
    # By memory: the inputs that a tensor comes from.
    origins = {tensor.memory: {at} for at, tensor in enumerate(inputs) if _is_integer(tensor)}
    for entry in log.entries:
        operands = () if entry.name in ALLOCATING else entry.operands
        sources = {at for operand in operands for at in origins.get(operand.memory, ())}
        for result in () if entry.is_view else entry.results:
            origins[result.memory] = sources if _is_integer(result) else set()
        for at in sources:
            _add_use(roles[at], entry)
        for at in origins.get(entry.args[1].memory, ()) if entry.name == "_ctc_loss" else ():
            roles[at].forbidden.add(entry.args[4] if entry.args[4:] else 0)
    return roles


def _add_use(role: Role, entry: Entry) -> None:
    name, moves = entry.name, entry.name in MOVING or entry.is_view
    if entry.op.__name__ in _TO_PYTHON:
        role.opaque = True
        return
    known = moves or name in _CHECKING | _ARITHMETIC or torch.Tag.pointwise in getattr(entry.op, "tags", ())
    role.unknown |= not known
    role.unknown_ops |= set() if known else {name}
    # A cast or a view may still be on its way to a kernel that torch does not see.
    role.harmless |= name in _CHECKING or (known and not (moves and any(map(_is_integer, entry.results))))
    role.indexes |= name in _CHECKING or name in _COMPARING
    role.ignored |= _ignored(name, entry.args)
    role.labels |= role.ignored | _singled_out(name, entry.args)


def _is_integer(tensor: TensorInfo) -> bool:
    return not is_inexact(tensor) and tensor.dtype != torch.bool


def _ignored(name: str, args: Sequence[Any]) -> set[int]:
    if name == "embedding":
        return {padding for padding in args[2:3] if padding >= 0}
    return {args[4]} if name.startswith("nll_loss") else set()


def _singled_out(name: str, args: Sequence[Any]) -> set[int]:
    if name not in _COMPARING or type(args[1]) is not int:
        return set()
    if name in ("eq", "ne"):
        return {args[1]}
    # A test of the sign treats every negative label alike.
    return {USUAL_IGNORED_LABEL} if args[1] == (0 if name in ("lt", "ge") else -1) else set()


def roles_of(task: Task) -> dict[int, Role]:
    """By position, for each integer input of the example."""
    return task.once(_roles)


def _roles(task: Task) -> dict[int, Role]:
    call, log, safe = task.call, OpLog(), task.oracle.independent or task.oracle.checks_shapes
    integers = [at for at, array in unpinned(call).items() if array.dtype.kind in "iu"]
    if not (integers and (run := task.oracle.run_natively(call, _PythonUses(log), log))):
        # NumPy and JAX survive any index. A function that is its own reference may not.
        return {at: Role(set(task.oracle.ignored_labels), opaque=safe) for at in integers}
    roles = _read_roles(log, run.inputs)
    for at in integers:
        # With no reference, a blank tensor is made for a kernel that takes every value on trust.
        roles[at].unknown |= not (safe or log.names.isdisjoint(ALLOCATING))
    return {at: roles[at] for at in integers}


def longest_list(task: Task, call: Call) -> int:
    """The most elements that the reference takes out with `tolist`. What it does with them is in no op."""
    task.oracle.run_natively(call.with_wrt(()), _PythonUses(log := OpLog()))
    listed = (entry.operands[0] for entry in log.entries if entry.op.__name__ == "tolist")
    return max((math.prod(tensor.shape) for tensor in listed), default=0)


def may_crash(task: Task, call: Call) -> bool:
    """Whether an index that nothing checks has left the range that the example shows to be safe."""
    unchecked = [at for at, role in roles_of(task).items() if role.is_unchecked]
    if not unchecked or len(call.arrays) != len(task.call.arrays):
        return False
    sizes = list(zip(_sizes(task.call), _sizes(call)))
    for at in unchecked:
        before, after = task.call.arrays[at], call.arrays[at]
        if after is before and all(old == new for old, new in sizes):
            continue
        # Narrower integers are quantised data, and offsets are kept in step with what they divide.
        if not (before.size and after.size) or before.itemsize < 4:
            continue
        if partition_in(example_contract(task).traits[at]):
            continue
        highest, reached = int(before.max()), int(after.max())
        # It may point into any axis that it fits, or count the elements of one that it equals.
        limits = [new - (old > highest) for old, new in sizes if old >= highest and (old > 1 or highest)]
        if reached > min(limits, default=highest) or int(after.min()) < min(int(before.min()), 0):
            return True
        forbidden = any((after == n).any() and not (before == n).any() for n in roles_of(task)[at].forbidden)
        if forbidden or (_are_offsets(before) and not _are_offsets(after)):
            return True
    return False


def _sizes(call: Call) -> list[int]:
    return [*(size for array in call.arrays for size in array.shape), *plain_arguments(call, [int]).values()]


def _are_offsets(array: Any) -> bool:
    return bool(array.ndim == 1 and array[0] == 0 and (array[1:] >= array[:-1]).all())
