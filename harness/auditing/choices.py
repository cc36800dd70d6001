"""What the user asked of an audit: which references, what to leave out, and how many calls to judge."""

import math
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from harness import torch_private
from harness.auditing.call_sites import CallSites, Owner
from harness.model.errors import UsageError, unknown_name
from harness.reference import catalogue_ops

_FIRST_CALLS = 3


class Choices:
    def __init__(self, references: Any, skip: Any, calls: int | str | None, command: bool = False) -> None:
        """`command` has remedies spelled as options of `harness audit`."""
        if calls not in (None, "all") and not (type(calls) is int and calls > 0):
            raise UsageError(f'calls must be a whole number above 0, or "all", not {calls!r}')
        if not isinstance(references, Mapping | None):
            kind = type(references).__name__
            raise UsageError(f"references must be a dict such as {{FusedOp: plain}}, not a {kind}")
        self._calls = math.inf if calls == "all" else calls and int(calls)
        self._command = command
        self._references = {
            _key(op, "a key of references"): _reference(value) for op, value in (references or {}).items()
        }
        is_one = isinstance(skip, str | nn.Module | torch_private.OpOverloadPacket)
        skipped = list(skip) if isinstance(skip, Iterable) and not is_one else [skip]
        self._modules = [part for part in skipped if isinstance(part, nn.Module)]
        self._skip = {_key(part, "what is skipped") for part in skipped if not isinstance(part, nn.Module)}
        self._used: set[Any] = set()

    def calls(self, custom: bool) -> float:
        """How many calls of one signature to judge."""
        return self._calls or (math.inf if custom else _FIRST_CALLS)

    def waiver(self, name: str) -> str:
        return "waive it with " + (f"--skip {shlex.quote(name)}" if self._command else f'skip=["{name}"]')

    def supply(self, name: str) -> str:
        option = f"--reference {shlex.quote(f'{name}=FILE.py:FUNCTION')}"
        return "give one with " + (option if self._command else f'references={{"{name}": plain_function}}')

    def remedy(self, name: str, wants_reference: bool) -> str:
        return f"{self.supply(name)}, or {self.waiver(name)}" if wants_reference else self.waiver(name)

    @property
    def leniency(self) -> str:
        return f"accept it with {'--no-strict' if self._command else 'strict=False'}"

    def waives(self, name: str) -> bool:
        return self._matching(self._skip, name, None) is not None

    def reference(self, label: str, function: type | None = None) -> Any:
        key = self._matching(self._references, label, function)
        return None if key is None else self._references[key]

    def skips(self, sites: CallSites, owner: Owner, label: str, function: type | None = None) -> bool:
        if not (self._skip or self._modules):
            return False
        parts = owner.name.split(".")
        around = {".".join(parts[:count]) for count in range(len(parts) + 1)}
        self._used |= (named := around & self._skip)
        held = (sites.owners.get(module) for module in self._modules)
        return (
            bool(named)
            or self._matching(self._skip, label, function) is not None
            or any(other and other.root == owner.root and other.name in around for other in held)
        )

    def _matching(self, keys: Any, label: str, function: type | None) -> Any:
        key = next((key for key in (function, label, label.partition(".")[2]) if key in keys), None)
        self._used.add(key)
        return key

    def _unused(self, keys: Iterable[Any]) -> list[str]:
        return sorted(getattr(key, "__name__", key) for key in keys if key not in self._used)

    def unused_references(self) -> list[str]:
        names = self._unused(self._references)
        return [f"references has {name}, which the step never called; take it out" for name in names]

    def unused_skips(self) -> list[str]:
        names = self._unused(self._skip)
        return [f"skip has {name}, which is no op or module that the step called" for name in names]


def _key(op: Any, role: str) -> Any:
    """An `autograd.Function`, or else a name."""
    op = getattr(op, "__self__", op) if getattr(op, "__name__", "") == "apply" else op
    op = torch_private.overload_of(op) if isinstance(op, torch.library.CustomOpDef) else op
    op = op.overloadpacket if isinstance(op, torch_private.OpOverload) else op
    if isinstance(op, str | torch_private.OpOverloadPacket):
        return str(op).replace("::", ".")
    if isinstance(op, type) and issubclass(op, torch.autograd.Function):
        return op
    raise UsageError(
        f"{role} must be an autograd.Function, an op of torch.ops or the name of one, not {op!r}"
    )


def _reference(value: Any) -> Any:
    if isinstance(value, str):
        if value not in catalogue_ops():
            raise unknown_name("op", value, catalogue_ops())
        return catalogue_ops()[value]
    if not callable(value):
        raise UsageError(f"a reference must be a function or a catalogue op, not a {type(value).__name__}")
    return value
