"""The parts of a step that ran out of the audit's sight. Each keeps it from a pass."""

import re
import weakref
from collections.abc import Iterable
from functools import partial
from threading import current_thread, get_ident
from typing import Any

import torch

from harness import torch_private
from harness.auditing.judge import Judge
from harness.auditing.places import Place
from harness.auditing.reading import address, memory_of
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.verdicts import not_judged

RAW = "raw kernels"
# A view computes nothing, so it may be older than the audit.
_VIEW = re.compile(
    r"(Alias|AsStrided|Expand|Permute|ReshapeAlias|Select|Slice|Split\w*|Squeeze|T|Transpose|Unbind|Unsqueeze"
    r"|(Unsafe)?View)Backward\d"
)
_IN_CPP = re.compile(r"torch::autograd::CppNode<(?:.*::)?(\w+).*>")
# The backward of each is another collective, which is judged in its turn.
_COLLECTIVES = ("AllToAllSingle", "AllGatherIntoTensor", "ReduceScatterTensor")
_SAMPLED_BYTES = 1 << 14


class Unseen:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        # Each thread numbers its own autograd nodes. These are the numbers that it gave out under the audit.
        self._numbers: dict[int, tuple[int, int]] = {}
        # The buffers that were allocated and that no op has written to, and where.
        self._unwritten: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        # While an optimizer steps, by address: the parameters that no call has written to, and some values.
        self._unstepped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # The numbers of the nodes that are written in C++, and whose op was seen.
        self.native_nodes: set[int] = set()

    def count_nodes(self, made: int = 0) -> None:
        """`made` is how many nodes of the current call autograd has numbered already."""
        number = torch_private.next_sequence_nr()
        self._numbers[get_ident()] = self._numbers.get(get_ident(), (number - made,))[0], number

    def before_backward(self, roots: Iterable[Any]) -> None:
        """Watch for nodes whose forward was not seen. Not all that the roots lead to need run."""
        self.count_nodes()
        pending, seen = [getattr(each, "grad_fn", getattr(each, "node", None)) for each in roots], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or hasattr(node, "variable"):
                continue
            seen.add(node)
            number = node._sequence_nr()
            if any(low <= number < high for low, high in self._numbers.values()) or _VIEW.fullmatch(
                node.name()
            ):
                pending += [child for child, _ in node.next_functions]
                if (found := _IN_CPP.fullmatch(node.name())) and number not in self.native_nodes:
                    node.register_prehook(partial(self._in_cpp, found[1]))
            else:
                node.register_prehook(self._earlier_forward)

    def _earlier_forward(self, _: Any) -> None:
        if not self._judge.closed:
            reason = "it ran before the block, or in another thread"
            self._judge.miss(
                "forward", "the forward of a backward in the block", reason, "move it into the block"
            )

    def _in_cpp(self, name: str, _: Any) -> None:
        if not (self._judge.closed or name in _COLLECTIVES):
            reason = "it is an autograd Function in C++ that no op was seen to call"
            self._judge.miss(name, name, reason, "register an op for it under the Autograd key")

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        for each in _parameters(optimizer):
            self._unstepped[address(each)] = each, _some_bytes(each)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A parameter that changed with no call shows a kernel that was given its pointer."""
        left = [self._unstepped.pop(address(each), None) for each in _parameters(optimizer)]
        if any(not torch.equal(_some_bytes(each), old) for each, old in filter(None, left)):
            name = type(optimizer).__name__
            reason = "code outside any autograd.Function or custom op changed the parameters"
            self._judge.miss(name, f"the step of {name}", reason, "make that a custom op with a reference")

    def other_thread(self, what: str) -> None:
        if not (self._judge.is_own_thread() or self._judge.closed):
            subject, reason = f"{what} in {current_thread().name}", "only the thread of the block is audited"
            self._judge.miss("threads", subject, reason, "enter the audit in that thread")

    def is_unwritten(self, tensor: torch.Tensor) -> bool:
        return bool(self._unwritten and address(tensor)) and tensor.untyped_storage() in self._unwritten

    def accounted_for(self, value: Any) -> None:
        for each in tensors_in(value) if self._unstepped else ():
            self._unstepped.pop(address(each), None)
        for each in tensors_in(value) if self._unwritten else ():
            if self.is_unwritten(each):
                del self._unwritten[each.untyped_storage()]

    def allocated(self, returned: Any, place: Place) -> None:
        for each in tensors_in(returned):
            # DistributedDataParallel fills tensors of indices in C++.
            if address(each) and (each.is_floating_point() or place.owner.kind != "DistributedDataParallel"):
                self._unwritten[each.untyped_storage()] = place

    def saw(self, schema: Schema, given: Given) -> None:
        """An op that reads what no op wrote shows a kernel that was called by its pointers."""
        if not self._unwritten:
            return
        self.accounted_for([given.get(name) for name in schema.written])
        ignored = schema.ignored(given)
        for each in tensors_in([value for name, value in given.items() if name not in ignored]):
            if self.is_unwritten(each):
                place = self._unwritten.pop(each.untyped_storage())
                # Outside the model, it is more likely that data were read into it.
                if (place.owner.kind or place.phase == "optimizer") and place.phase != "backward":
                    at = f" at {place.lines[0]}" if place.lines else ""
                    why = f"code outside any autograd.Function or custom op filled the tensor made{at}"
                    self._judge.leave_out(place, RAW, not_judged(why))


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    found = tensors_in([group["params"] for group in optimizer.param_groups])
    local = (getattr(each, "_local_tensor", each).detach() for each in found)
    return [each for each in local if memory_of(each) is not None]


def _some_bytes(tensor: torch.Tensor) -> torch.Tensor:
    memory = memory_of(tensor)
    return torch.empty(0) if memory is None else memory[:_SAMPLED_BYTES].clone()
