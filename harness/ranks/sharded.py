"""`harness.sharded`, and the function or module that it returns."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from harness.adapters.torch.flat_function import name_of
from harness.model.errors import UsageError
from harness.ranks import checking
from harness.ranks.placing import Declaration, require_placements
from harness.ranks.session import Session

_MOST_RANKS = 64


def sharded(
    fn: Callable[..., Any],
    inputs: Any,
    outputs: Any,
    gradients: Any = None,
    world_size: int | Iterable[int] | None = None,
    *,
    uneven: bool = False,
    timeout: float = 30.0,
    prepare: Callable[..., Any] | None = None,
) -> "Whole | WholeModule":
    """`fn`, which runs on each rank's shares, as a function of whole tensors to give to `harness.check`.

    Args:
        fn: A function or module. It runs with the default process group up.
        inputs: A list with a placement for each argument, or a dict by name. A tensor that is given no
            placement is replicated.
        outputs: A list with a placement for each tensor that `fn` returns.
        gradients: As `inputs`, for gradients that are not placed as their input is. `Partial("sum")` suits
            a replicated weight whose gradient is reduced later.
        world_size: A number, or a list to check at each. The default is 2, or the running group's size.
        uneven: Allow shards of unequal sizes, cut as `torch.chunk` cuts. The last may be empty.
        timeout: Seconds for one forward or backward.
        prepare: For a module. `prepare(module, mesh)` runs on each rank before each forward, and may
            return a wrapper.
    """
    if not callable(fn):
        raise UsageError(f"the first argument must be a function or a module, not a {type(fn).__name__}")
    for what, declared in (("inputs", inputs), ("outputs", outputs), ("gradients", gradients)):
        require_placements(what, declared)
    sizes = list(world_size) if isinstance(world_size, Iterable) else [world_size]
    if world_size is not None and not (
        sizes and all(type(n) is int and 1 <= n <= _MOST_RANKS for n in sizes)
    ):
        raise UsageError(
            f"world_size must be a number from 1 to {_MOST_RANKS}, or a list of them, not {world_size!r}"
        )
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    is_module = isinstance(fn, torch.nn.Module)
    if prepare is not None and not (is_module and callable(prepare)):
        raise UsageError("prepare must be a function of a module and a mesh, and fn must be that module")
    world_sizes = tuple(dict.fromkeys(filter(None, sizes)))
    declaration = Declaration(fn, inputs, outputs, gradients, world_sizes, uneven, timeout, prepare)
    return WholeModule(declaration, declaration.fn) if is_module else Whole(declaration)


class Whole:
    """Called on its own it makes a session for that call. `check` binds it to one that lasts."""

    harness_frontend = checking

    def __init__(
        self, declaration: Declaration, session: Session | None = None, module: torch.nn.Module | None = None
    ) -> None:
        self.declaration, self._session, self._module = declaration, session, module
        self.__signature__ = declaration.signature
        self.__name__ = name_of(declaration.fn) + (f"-{session.size}-ranks" if session else "")

    def bound_to(self, session: Session) -> "Whole":
        return Whole(self.declaration, session)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._session:
            return self._session.call(args, kwargs, self._module)
        size, *others = checking.world_sizes(self.declaration)
        if others:
            raise UsageError(
                "a list of world sizes is only for a function that is itself given to harness.check"
            )
        session = Session(self.declaration, size)
        try:
            return session.call(args, kwargs, self._module)
        except Exception:
            session.leave_nothing(only_if_lost=True)
            raise


class WholeModule(torch.nn.Module):
    """It has the module's own parameters and buffers, under the same names."""

    harness_frontend = checking

    def __init__(
        self, declaration: Declaration, module: torch.nn.Module, session: Session | None = None
    ) -> None:
        super().__init__()
        self.training = module.training
        for name, parameter in module.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in module.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        for name, child in module.named_children():
            self.add_module(name, child)
        self.forward = whole = Whole(declaration, session, self)
        self.declaration, self.__name__ = declaration, whole.__name__

    def bound_to(self, session: Session) -> "WholeModule":
        return WholeModule(self.declaration, self, session)
