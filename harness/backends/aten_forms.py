"""Running an ATen op through its in-place or `out=` form, wherever a function calls the ordinary one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from harness import torch_private
from harness.backends.aten_kernels import op_named, overloads
from harness.model.errors import Fault, UsageError, one_line


class Form(NamedTuple):
    in_place: bool
    # Whether the tensor that is written has its axes reversed in memory, and gaps between its elements.
    strided: bool


FORMS = {
    "in-place": Form(True, False),
    "out": Form(False, False),
    "in-place-strided": Form(True, True),
    "out-strided": Form(False, True),
}


def is_in_place(name: str) -> bool:
    return name.partition(".")[0].endswith("_")


def functional_of(name: str) -> str | None:
    """The overload that returns what this one writes, if this is an in-place or `out=` form."""

    def inputs(name: str) -> list[str]:
        arguments = torch_private.schema_of(op_named(name)).arguments
        return [str(argument.type) for argument in arguments if not argument.is_out]

    def is_functional(name: str) -> bool:
        return not (torch_private.schema_of(op_named(name)).is_mutable or op_named(name).is_view)

    if not torch_private.schema_of(op_named(name)).is_mutable:
        return None
    try:
        siblings = overloads(name.partition(".")[0].removesuffix("_"))
    except UsageError:
        return None
    return next(
        (sibling for sibling in siblings if is_functional(sibling) and inputs(sibling) == inputs(name)), None
    )


class Substituting(torch_private.Mode):
    """It lies below autograd, so a backward's kernels are replaced too, and gradients flow as before."""

    def __init__(
        self, kernels: Mapping[str, str], form: Form, is_unsupported: Callable[[Exception], bool]
    ) -> None:
        """`kernels` maps each functional overload to the one that stands in for it."""
        super().__init__()
        self._kernels, self._form, self._is_unsupported = kernels, form, is_unsupported
        self.used: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # It shows what shapes and dtypes to write into.
        result = func(*args, **kwargs)
        name = self._kernels.get(func.name())
        if name is None or not all(map(torch.is_tensor, torch_private.tree_leaves(result))):
            return result
        written = torch_private.tree_map_only(torch.Tensor, self._blank, result)
        if self._form.in_place:
            # An elementwise op's first operand may as well be broadcast beforehand.
            shaped = torch.Tag.pointwise not in func.tags
            if _kinds(args[0], shaped) != _kinds(result, shaped):
                return result
            for target, source in zip(*map(torch_private.tree_leaves, (written, args[0]))):
                target.copy_(source)
            args = (written, *args[1:])
        else:
            names = [
                argument.name
                for argument in torch_private.schema_of(op_named(name)).arguments
                if argument.is_out
            ]
            kwargs = kwargs | dict(zip(names, written if names[1:] else [written]))
        self._write(name, args, kwargs)
        # What was written counts, not what was returned. It goes on in the functional op's layout.
        targets = iter(torch_private.tree_leaves(written))
        return torch_private.tree_map_only(
            torch.Tensor, lambda each: torch.empty_like(each).copy_(next(targets)), result
        )

    def _write(self, name: str, args: Any, kwargs: Any) -> None:
        self.used.add(name)
        try:
            op_named(name)(*args, **kwargs)
        except Exception as error:
            if self._form.strided or self._is_unsupported(error):
                raise
            raise Fault(f"{name} raised {one_line(error)}") from error

    def _blank(self, like: torch.Tensor) -> torch.Tensor:
        garbage = torch.nan if like.is_floating_point() or like.is_complex() else 113
        if not self._form.strided:
            return like.new_full(like.shape, garbage)
        spaced = like.new_full((*reversed(like.shape), 2), garbage)[..., 0]
        return spaced.permute(list(reversed(range(like.ndim))))


def _kinds(tensors: Any, shaped: bool) -> list[Any]:
    leaves = torch_private.tree_leaves(tensors)
    return [torch.is_tensor(leaf) and (shaped and leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]
