"""What the user declared, and the placement that it gives to each tensor of a call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from harness.model.errors import UsageError, unknown_name
from harness.model.objects import Hole
from harness.model.tree import map_leaves
from harness.ranks.shares import describe, is_average, require_fit
from harness.ranks.templates import filled, taken_apart


@dataclass(frozen=True, eq=False)
class Declaration:
    """The arguments of `harness.sharded`."""

    fn: Any
    inputs: Any
    outputs: Any
    gradients: Any
    # Empty if none was given.
    world_sizes: tuple[int, ...]
    uneven: bool
    timeout: float
    prepare: Callable[..., Any] | None

    @cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.fn.forward if isinstance(self.fn, torch.nn.Module) else self.fn)
        except (TypeError, ValueError):
            return inspect.signature(lambda *args, **kwargs: None)

    def require_fit(self, inputs: Sequence["Placed"], size: int) -> None:
        for arg in inputs:
            require_fit(arg.name, arg.tensor.shape, arg.placement, size, self.uneven)


class Placed(NamedTuple):
    name: str
    tensor: torch.Tensor
    placement: Placement
    gradient: Placement


def require_placements(what: str, declared: Any) -> None:
    def require(leaf: Any, path: str) -> None:
        known = type(leaf) in (Shard, Replicate) or (
            type(leaf) is Partial and leaf.reduce_op in ("sum", "avg")
        )
        if not known and (leaf is not None or what == "outputs"):
            raise UsageError(
                f'{path} must be Shard(axis), Replicate(), Partial("sum") or Partial("avg"), not {leaf!r}'
            )

    map_leaves(require, declared, what)


def place(
    declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any], module: torch.nn.Module | None
) -> tuple[Any, list[Placed]]:
    """The arguments, keywords and module state with a Hole for each tensor, and those tensors."""
    parameters = dict(module.named_parameters()) if module is not None else {}
    state = parameters | dict(module.named_buffers()) if module is not None else {}
    formal = declaration.signature.parameters.values()
    labels = [arg.name for arg in formal if arg.kind <= arg.POSITIONAL_OR_KEYWORD][: len(args)]
    labels += [f"input {at}" for at in range(len(labels), len(args))]
    arguments = [*zip(labels, args), *kwargs.items(), *state.items()]
    names, apart = [name for name, _ in arguments], [taken_apart(value, name) for name, value in arguments]
    given = len(args) + len(kwargs)
    # What a list of placements may stand for: plain arguments, keywords and parameters can be left out.
    holding = [at for at in range(len(args)) if apart[at][1]]
    keywords = [at for at in range(len(args), given) if apart[at][1]]
    readings = [
        [*positional, *named, *own]
        for positional in (holding, range(len(args)))
        for named in ((), keywords)
        for own in ((), range(given, given + len(parameters)))
    ]
    inputs = _by_argument("inputs", declaration.inputs, names, readings)
    gradients = _by_argument("gradients", declaration.gradients, names, readings)
    placed: list[Placed] = []
    holes: dict[Any, Hole] = {}

    def hole(path: str, tensor: torch.Tensor, declared: Placement | None, wanted: Placement | None) -> Hole:
        placement = declared or Replicate()
        gradient = _gradient_placement(path, tensor.ndim, placement, wanted)
        # One tensor passed twice, and placed alike, stays one tensor.
        if (key := (id(tensor), placement, gradient)) not in holes:
            holes[key] = Hole(len(placed))
            placed.append(Placed(path, tensor, placement, gradient))
        return holes[key]

    taken = []
    for at, (template, tensors) in enumerate(apart):
        declared = for_each(f"tensors in {names[at]}", "inputs", inputs.get(at), len(tensors))
        wanted = for_each(f"tensors in {names[at]}", "gradients", gradients.get(at), len(tensors))
        taken.append(filled(template, [hole(*found, *own) for found, *own in zip(tensors, declared, wanted)]))
    templates = taken[: len(args)], dict(zip(kwargs, taken[len(args) :])), dict(zip(state, taken[given:]))
    return templates, placed


def _by_argument(what: str, declared: Any, names: list[str], readings: list[list[int]]) -> dict[int, Any]:
    if isinstance(declared, Mapping):
        for name in declared.keys() - names:
            raise UsageError(f"{what}: {unknown_name('argument or parameter', name, names)}")
        return {at: declared.get(name) for at, name in enumerate(names)}
    if not isinstance(declared, list | tuple):
        return dict.fromkeys(readings[0], declared)
    for reading in readings:
        if len(reading) == len(declared):
            return dict(zip(reading, declared))
    due = ", ".join(names[at] for at in readings[3])
    raise UsageError(f"{what} has {len(declared)} placements, but the tensors to place are: {due}")


def for_each(tensors: str, what: str, declared: Any, count: int) -> list[Any]:
    """One placement stands for all."""
    if not isinstance(declared, list | tuple | Mapping):
        return [declared] * count
    flat: list[Any] = []
    map_leaves(lambda leaf, _: flat.append(leaf), declared)
    if len(flat) != count:
        raise UsageError(f"{what} has {len(flat)} placements for the {count} {tensors}")
    return flat


def _gradient_placement(name: str, axes: int, placement: Placement, wanted: Placement | None) -> Placement:
    if wanted is None:
        # Every term of a sum has the sum's whole gradient, and every term of a mean an equal part of it.
        if isinstance(placement, Partial):
            return Partial("sum") if is_average(placement) else Replicate()
        return placement
    first, second = (one.dim % (axes or 1) if isinstance(one, Shard) else None for one in (placement, wanted))
    if first != second:
        raise UsageError(
            f"gradients: {describe(wanted)} does not fit {name}, which is {describe(placement)}: "
            "a rank's gradient has the shape of its share"
        )
    return wanted
