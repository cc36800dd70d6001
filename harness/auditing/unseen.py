"""The parts of a step that ran out of the audit's sight. Each keeps it from a pass."""

import re
import weakref
from collections.abc import Iterable
from functools import partial
from threading import get_ident
from typing import Any

import torch

from harness import torch_private
from harness.auditing.call_sites import CallSite
from harness.auditing.reading import address, memory_of
from harness.auditing.scheduler import Scheduler
from harness.auditing.schemas import Given, Schema, tensors_in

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
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # Each thread numbers its own autograd nodes. These are the numbers that it gave out under the audit.
        self._numbers: dict[int, tuple[int, int]] = {}
        # The buffers that were allocated and that no op has written to, and where.
        self._unwritten: weakref.WeakKeyDictionary[Any, CallSite] = weakref.WeakKeyDictionary()
        # While an optimizer steps, by address: the parameters that no call has written to, and some values.
        self._unstepped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # The numbers of the nodes that are written in C++, and whose op was seen.
        self.native_nodes: set[int] = set()

    def miss(self, name: str, subject: str, reason: str, supply: str) -> None:
        """`name` is what `skip` knows it by."""
        choices = self._scheduler.choices
        if not (self._scheduler.closed or choices.waives(name)):
            self._scheduler.ledger.require(name, subject, f"{supply}, or {choices.waiver(name)}", reason)

    def count_nodes(self, made: int = 0) -> None:
        """`made` is how many nodes of the current call autograd has numbered already."""
        number = torch_private.next_sequence_nr()
        self._numbers[get_ident()] = self._numbers.get(get_ident(), (number - made,))[0], number

    def before_backward(self, roots: Iterable[Any]) -> None:
        """Watch for nodes whose forward was not seen. Not all that the roots lead to need run."""
        self.count_nodes()
        pending, seen = [getattr(root, "grad_fn", getattr(root, "node", None)) for root in roots], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or hasattr(node, "variable"):
                continue
            seen.add(node)
            number, name = torch_private.sequence_nr(node), node.name()
            if any(low <= number < high for low, high in self._numbers.values()) or _VIEW.fullmatch(name):
                pending += [child for child, _ in node.next_functions]
                found = _IN_CPP.fullmatch(name)
                if found and found[1] not in _COLLECTIVES and number not in self.native_nodes:
                    node.register_prehook(partial(self._in_cpp, found[1]))
            else:
                node.register_prehook(self._earlier_forward)

    def _earlier_forward(self, _: Any) -> None:
        reason = "it ran before the block, or in another thread"
        self.miss("forward", "the forward of a backward in the block", reason, "move it into the block")

    def _in_cpp(self, name: str, _: Any) -> None:
        reason = "it is an autograd Function in C++ that no op was seen to call"
        self.miss(name, name, reason, "register an op for it under the Autograd key")

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        for tensor in _parameters(optimizer):
            self._unstepped[address(tensor)] = tensor, _some_bytes(tensor)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A parameter that changed with no call shows a kernel that was given its pointer."""
        left = [self._unstepped.pop(address(tensor), None) for tensor in _parameters(optimizer)]
        if any(not torch.equal(_some_bytes(tensor), old) for tensor, old in filter(None, left)):
            name = type(optimizer).__name__
            reason = "code outside any autograd.Function or custom op changed the parameters"
            self.miss(name, f"the step of {name}", reason, "make that a custom op with a reference")

    def is_unwritten(self, tensor: torch.Tensor) -> bool:
        return bool(self._unwritten and address(tensor)) and tensor.untyped_storage() in self._unwritten

    def accounted_for(self, value: Any) -> None:
        for tensor in tensors_in(value) if self._unstepped or self._unwritten else ():
            self._unstepped.pop(address(tensor), None)
            if self.is_unwritten(tensor):
                del self._unwritten[tensor.untyped_storage()]

    def allocated(self, returned: Any, site: CallSite) -> None:
        for tensor in tensors_in(returned):
            # DistributedDataParallel fills tensors of indices in C++.
            is_index = not tensor.is_floating_point() and site.owner.kind == "DistributedDataParallel"
            if address(tensor) and not is_index:
                self._unwritten[tensor.untyped_storage()] = site

    def saw(self, schema: Schema, given: Given) -> None:
        """An op that reads what no op wrote shows a kernel that was called by its pointers."""
        self.accounted_for(schema.overwritten(given))
        if not self._unwritten:
            return
        read = [value for name, value in given.items() if name not in schema.ignored(given)]
        for tensor in tensors_in(read):
            if self.is_unwritten(tensor):
                site = self._unwritten.pop(tensor.untyped_storage())
                # Outside the model, it is more likely that data were read into it.
                if (site.owner.kind or site.phase == "optimizer") and site.phase != "backward":
                    at = f" at {site.lines[0]}" if site.lines else ""
                    why = f"code outside any autograd.Function or custom op filled the tensor made{at}"
                    self._scheduler.leave_out("raw kernels", why, site)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    found = tensors_in([group["params"] for group in optimizer.param_groups])
    local = (torch_private.local_part(tensor).detach() for tensor in found)
    return [tensor for tensor in local if memory_of(tensor) is not None]


def _some_bytes(tensor: torch.Tensor) -> torch.Tensor:
    memory = memory_of(tensor)
    return torch.empty(0) if memory is None else memory[:_SAMPLED_BYTES].clone()
