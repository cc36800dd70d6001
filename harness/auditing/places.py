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
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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
class Place:
    owner: Owner = Owner()  # noqa: RUF009
    phase: str = "forward"
    # The innermost line outside torch; then, if that is a library's, the user's own that led there.
    lines: tuple[str, ...] = ()
    # Whether checkpointing is running a forward again, only to get its saved tensors back.
    recomputed: bool = False


class Places:
    def __init__(self, model: nn.Module | None) -> None:
        self._owners: WeakKeyDictionary[nn.Module, Owner] = WeakKeyDictionary()
        self._roots = Counter[str]()
        # By thread, since each numbers its own nodes: from which node on they were made in which place.
        self._origins: defaultdict[int, list[tuple[int, Place]]] = defaultdict(list)
        self._main = threading.get_ident()
        self._holders: dict[int, Owner] | None = None
        self._last_updated: dict[int, Owner] = {}
        self._optimizer: Any = None
        if model is not None:
            self._learn(model)

    @property
    def modules(self) -> list[Owner]:
        return list(self._owners.values())

    def owner_of(self, module: nn.Module) -> Owner | None:
        return self._owners.get(module)

    def here(self, node_ahead: bool = False) -> Place:
        """Autograd makes an op's node before the op is seen, and a Function's after: `node_ahead`."""
        stack = _Stack(sys._getframe(1))
        node = torch_private.current_autograd_node()
        if node is not None and not (stack.modules_in_backward or stack.recomputed):
            return self._of_node(node, stack)
        owner = self._innermost(stack.modules)
        if stack.updating:
            if stack.optimizer is not self._optimizer:
                self._holders, self._optimizer = None, stack.optimizer
            return Place(owner, "optimizer", stack.lines)
        self._holders = self._optimizer = None
        place = Place(owner, "forward", stack.lines, stack.recomputed)
        self._remember(torch_private.next_sequence_nr() - (not node_ahead), place, node_ahead)
        return place

    def updating(self, place: Place, given: Any, index: int) -> Place:
        """An optimizer's call belongs to the module whose parameter it works on, or last worked on."""
        if self._holders is None:
            self._holders, self._last_updated = dict(self._held(self._optimizer)), {}
        pointers = (each.data_ptr() for each in tensors_in(given) if address(each))
        if found := next(filter(None, map(self._holders.get, pointers)), None):
            self._last_updated[index] = found
        return replace(place, owner=self._last_updated.get(index, place.owner))

    def _held(self, optimizer: Any) -> Iterator[tuple[int, Owner]]:
        # In reverse, so that a tied parameter has the name that `named_parameters` gives it.
        for module, owner in reversed(list(self._owners.items())):
            for parameter in module.parameters(recurse=False):
                state = optimizer.state.get(parameter) if optimizer else None
                grad = parameter.grad if parameter.is_leaf else None
                for each in tensors_in([parameter, grad, state]):
                    local = getattr(each, "_local_tensor", each)
                    if address(local):
                        yield local.data_ptr(), owner

    def _learn(self, root: nn.Module) -> None:
        label = type(root).__name__
        # A loss may be built anew for each step, and is the same module to its user.
        if next(root.parameters(), None) is not None:
            self._roots[label] += 1
            label += f" #{self._roots[label]}" * (self._roots[label] > 1)
        for name, module in root.named_modules():
            self._owners.setdefault(module, Owner(label, name, type(module).__name__))

    def _innermost(self, frames: list[FrameType]) -> Owner:
        modules = []
        for frame in frames:
            if isinstance(module := frame.f_locals.get("self"), nn.Module):
                if module in self._owners:
                    return self._owners[module]
                modules.append(module)
        if not modules:
            return Owner()
        self._learn(modules[-1])
        return next(self._owners[each] for each in modules if each in self._owners)

    def _remember(self, number: int, place: Place, exact: bool) -> None:
        origins = self._origins[threading.get_ident()]
        # Calls that make no node see the number of an earlier one, which is not theirs to claim.
        if not origins or number > origins[-1][0]:
            origins.append((number, place))
        elif exact and number == origins[-1][0]:
            origins[-1] = (number, place)
        if len(origins) > _REMEMBERED:
            del origins[: _REMEMBERED // 2]

    def _of_node(self, node: Any, stack: "_Stack") -> Place:
        self._holders = self._optimizer = None
        if isinstance(parameter := getattr(node, "variable", None), nn.Parameter):
            if not hasattr(self, "_parameters") or id(parameter) not in self._parameters:
                self._parameters: dict[int, Owner] = {id(parameter): Owner()} | {
                    id(each): owner
                    for module, owner in reversed(list(self._owners.items()))
                    for each in module.parameters(recurse=False)
                }
            return Place(self._parameters[id(parameter)], "backward", stack.lines)
        origins = self._origins[threading.get_ident() if stack.in_checkpoint else self._main]
        # A view's node is made when it is first needed, and takes the place of the next call.
        at = bisect.bisect_left(origins, node._sequence_nr(), key=lambda origin: origin[0])
        if at == len(origins) or node._sequence_nr() < origins[0][0]:
            return Place(phase="backward", lines=stack.lines)
        return replace(origins[at][1], phase="backward", recomputed=False)


class _Stack:
    def __init__(self, frame: FrameType | None) -> None:
        # Innermost first.
        self.modules: list[FrameType] = []
        self.modules_in_backward = self.recomputed = self.in_checkpoint = self.updating = False
        self.optimizer: Any = None
        lines: list[str] = []
        users_line = in_backward = False
        while frame is not None:
            role, whose = _classified(frame.f_code)
            if role == "module":
                self.modules.append(frame)
                self.modules_in_backward |= not in_backward
            elif role == "backward":
                in_backward = True
            elif role == "recompute":
                self.recomputed |= not in_backward
            elif role == "checkpoint":
                self.in_checkpoint = True
            elif role == "step" and isinstance(
                optimizer := frame.f_locals.get("self"), torch.optim.Optimizer
            ):
                self.optimizer = optimizer
                self.updating |= not self.modules
            elif role == "update":
                self.updating = True
            if whose and not users_line and (whose == "user" or not lines):
                lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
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


def _classified(code: CodeType) -> tuple[str, str]:
    """What a frame of this code tells, and whose code it is."""
    return _role(code.co_filename, code.co_name), _whose(code.co_filename)


@cache
def _role(filename: str, name: str) -> str:
    path = Path(filename)
    if path == _TORCH / "utils/checkpoint.py":
        return {"recompute_fn": "recompute", "backward": "checkpoint"}.get(name, "")
    if path in _UPDATING:
        return "update" if name != "scale" else ""
    roles = {"_call_impl": "module", "forward": "module", "step": "step", "_engine_run_backward": "backward"}
    return roles.get(name, "")
