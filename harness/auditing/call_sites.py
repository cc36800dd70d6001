"""Where a call was made: its module, its phase and the user's line. All is read off the Python stack."""

import bisect
import sys
import sysconfig
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from harness import torch_private
from harness.auditing.reading import address
from harness.auditing.schemas import tensors_in

PHASES = ("forward", "backward", "optimizer")
_TORCH = Path(torch.__file__).parent
_NOT_THE_USERS = (_TORCH, Path(__file__).parents[1])
_LIBRARIES = Path(sysconfig.get_path("stdlib"))
_UPDATING = (_TORCH / "nn/utils/clip_grad.py", _TORCH / "amp/grad_scaler.py")
_DDP = nn.parallel.DistributedDataParallel.forward.__code__
# Autograd nodes whose origin is kept. A graph that is older than this loses its modules' names.
_REMEMBERED = 1 << 19


class Owner(NamedTuple):
    """A module: the outermost one that holds it, its name there, and its class."""

    root: str = ""
    name: str = ""
    kind: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})" if self.name else self.kind


@dataclass(frozen=True)
class CallSite:
    owner: Owner = Owner()  # noqa: RUF009
    phase: str = "forward"
    # The innermost line outside torch; then, if that is a library's, the user's own that led there.
    lines: tuple[str, ...] = ()
    # Whether checkpointing is running a forward again, only to get its saved tensors back.
    recomputed: bool = False

    @property
    def in_backward(self) -> "CallSite":
        return replace(self, phase="backward", recomputed=False)


class CallSites:
    def __init__(self, model: nn.Module | None) -> None:
        self.owners: WeakKeyDictionary[nn.Module, Owner] = WeakKeyDictionary()
        self.data_parallel: WeakSet[Any] = WeakSet()
        self._roots = Counter[str]()
        # By thread, since each numbers its own nodes: from which node on they were made at which site.
        self._origins: defaultdict[int, list[tuple[int, CallSite]]] = defaultdict(list)
        self._main = threading.get_ident()
        self._holders: dict[int, Owner] | None = None
        self._last_updated: dict[int, Owner] = {}
        self._optimizer: Any = None
        # By the id of a parameter.
        self._parameters: dict[int, Owner] = {}
        if model is not None:
            self._learn(model)

    def here(self, node_ahead: bool = False) -> CallSite:
        """Autograd makes an op's node before the op is seen, and a Function's after: `node_ahead`."""
        stack = _Stack(sys._getframe(1))
        node = torch_private.current_autograd_node()
        if node is not None and not (stack.modules_in_backward or stack.recomputed):
            return self._of_node(node, stack)
        owner = self._innermost(stack.modules)
        self.data_parallel.update(frame.f_locals["self"] for frame in stack.modules if frame.f_code is _DDP)
        if stack.updating:
            if stack.optimizer is not self._optimizer:
                self._holders, self._optimizer = None, stack.optimizer
            return CallSite(owner, "optimizer", stack.lines)
        self._holders = self._optimizer = None
        site = CallSite(owner, "forward", stack.lines, stack.recomputed)
        self._remember(torch_private.next_sequence_nr() - (not node_ahead), site, node_ahead)
        return site

    def by_parameter(self, site: CallSite, given: Any, index: int) -> CallSite:
        """An optimizer's call belongs to the module whose parameter it works on, or last worked on."""
        if site.phase != "optimizer":
            return site
        if self._holders is None:
            self._holders, self._last_updated = dict(self._held(self._optimizer)), {}
        pointers = (tensor.data_ptr() for tensor in tensors_in(given) if address(tensor))
        if found := next(filter(None, map(self._holders.get, pointers)), None):
            self._last_updated[index] = found
        return replace(site, owner=self._last_updated.get(index, site.owner))

    def parameters(self) -> Iterator[tuple[str, Owner, nn.Parameter]]:
        # In reverse, so that a tied parameter ends up with the name that `named_parameters` gives it.
        for module, owner in reversed(list(self.owners.items())):
            for name, parameter in reversed(list(module.named_parameters(owner.name, recurse=False))):
                yield name, owner, parameter

    def _held(self, optimizer: Any) -> Iterator[tuple[int, Owner]]:
        for _, owner, parameter in self.parameters():
            state = optimizer.state.get(parameter) if optimizer else None
            tensors = tensors_in([parameter, parameter.grad if parameter.is_leaf else None, state])
            yield from ((x.data_ptr(), owner) for x in map(torch_private.local_part, tensors) if address(x))

    def _learn(self, root: nn.Module) -> None:
        label = type(root).__name__
        # A loss may be built anew for each step, and is the same module to its user.
        if next(root.parameters(), None) is not None:
            self._roots[label] += 1
            label += f" #{self._roots[label]}" if self._roots[label] > 1 else ""
        for name, module in root.named_modules():
            self.owners.setdefault(module, Owner(label, name, type(module).__name__))

    def _innermost(self, frames: list[FrameType]) -> Owner:
        modules = []
        for frame in frames:
            if isinstance(module := frame.f_locals.get("self"), nn.Module):
                if module in self.owners:
                    return self.owners[module]
                modules.append(module)
        if not modules:
            return Owner()
        self._learn(modules[-1])
        return next(self.owners[module] for module in modules if module in self.owners)

    def _remember(self, number: int, site: CallSite, exact: bool) -> None:
        origins = self._origins[threading.get_ident()]
        # Calls that make no node see the number of an earlier one, which is not theirs to claim.
        if not origins or number > origins[-1][0]:
            origins.append((number, site))
        elif exact and number == origins[-1][0]:
            origins[-1] = (number, site)
        if len(origins) > _REMEMBERED:
            del origins[: _REMEMBERED // 2]

    def _of_node(self, node: Any, stack: "_Stack") -> CallSite:
        self._holders = self._optimizer = None
        if isinstance(parameter := getattr(node, "variable", None), nn.Parameter):
            if id(parameter) not in self._parameters:
                self._parameters = {id(known): owner for _, owner, known in self.parameters()}
            return CallSite(self._parameters.setdefault(id(parameter), Owner()), "backward", stack.lines)
        origins = self._origins[threading.get_ident() if stack.in_checkpoint else self._main]
        # A view's node is made when it is first needed, and takes the place of the next call.
        number = torch_private.sequence_nr(node)
        at = bisect.bisect_left(origins, number, key=lambda origin: origin[0])
        if at == len(origins) or number < origins[0][0]:
            return CallSite(phase="backward", lines=stack.lines)
        return origins[at][1].in_backward


class _Stack:
    def __init__(self, frame: FrameType | None) -> None:
        # Innermost first.
        self.modules: list[FrameType] = []
        self.modules_in_backward = self.recomputed = self.in_checkpoint = self.updating = False
        self.optimizer: Any = None
        lines: list[str] = []
        users_line = in_backward = False
        while frame is not None:
            filename = frame.f_code.co_filename
            role, whose = _role(filename, frame.f_code.co_name), _whose(filename)
            if role == "module":
                self.modules.append(frame)
                self.modules_in_backward |= not in_backward
            elif role == "backward":
                in_backward = True
            elif role == "recompute":
                self.recomputed |= not in_backward
            elif role == "checkpoint":
                self.in_checkpoint = True
            elif role == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
                self.optimizer = frame.f_locals["self"]
                self.updating |= not self.modules
            elif role == "update":
                self.updating = True
            if whose and not users_line and (whose == "user" or not lines):
                lines.append(f"{filename}:{frame.f_lineno}")
                users_line = whose == "user"
            frame = frame.f_back
        self.lines = tuple(lines)


@cache
def _whose(filename: str) -> str:
    path = Path(filename)
    if any(map(path.is_relative_to, _NOT_THE_USERS)) or filename.startswith("<frozen"):
        return ""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "" if path.is_relative_to(_LIBRARIES) else "user"


@cache
def _role(filename: str, name: str) -> str:
    path = Path(filename)
    if path == _TORCH / "utils/checkpoint.py":
        return {"recompute_fn": "recompute", "backward": "checkpoint"}.get(name, "")
    if path in _UPDATING:
        return "update" if name != "scale" else ""
    roles = {"_call_impl": "module", "forward": "module", "step": "step", "_engine_run_backward": "backward"}
    return roles.get(name, "")
