"""Arguments that keep their state in C, and how each call gets its own: unusual tensors and generators."""

from dataclasses import dataclass
from typing import Any

import torch

from harness.backends import torch_nested, torch_sparse
from harness.backends.torch_nested import Nested
from harness.backends.torch_sparse import Sparse, is_sparse
from harness.model.errors import Fault, UsageError
from harness.model.objects import Recipe


@dataclass(eq=False)
class Seeded(Recipe):
    device: str
    state: bytes

    def made(self) -> torch.Generator:
        state = torch.frombuffer(bytearray(self.state), dtype=torch.uint8)
        return torch.Generator(self.device).set_state(state)


@dataclass(eq=False)
class Subclassed(Recipe):
    """A tensor that has its own elements, and a class or attributes besides."""

    kind: type[torch.Tensor]
    data: Any
    attributes: dict[str, Any]

    def made(self) -> torch.Tensor:
        tensor = self.data.as_subclass(self.kind)
        vars(tensor).update(self.attributes)
        if "grad" in self.attributes and not self.data.is_meta:
            tensor.grad = self.attributes["grad"]
        return tensor


@dataclass(eq=False)
class Wrapped(Recipe):
    """A tensor that keeps its elements in other tensors, and names them in `__tensor_flatten__`."""

    kind: Any
    inner: dict[str, Any]
    context: Any
    # None if it has the shape of its one inner tensor, which then also takes its gradient.
    form: tuple[tuple[int, ...], tuple[int, ...]] | None

    def made(self) -> torch.Tensor:
        # Older stored failures hold a jagged tensor in this form.
        if self.kind.__module__.startswith("torch.nested"):
            values, offsets, lengths = map(self.inner.get, ("_values", "_offsets", "_lengths"))
            return Nested(values, offsets, torch.jagged, self.context["ragged_idx"] - 1, lengths).made()
        if self.form is not None:
            return self.kind.__tensor_unflatten__(self.inner, self.context, *self.form)  # type: ignore[no-any-return]
        [(name, tensor)] = self.inner.items()
        return _Rewrapping.apply(  # type: ignore[no-any-return]
            tensor,
            lambda x: self.kind.__tensor_unflatten__({name: x}, self.context, x.shape, x.stride()),
            lambda gradient: unwrapped(gradient)[0],
        )


class _Rewrapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, there: Any, back: Any) -> Any:
        ctx.back = back
        return there(tensor.detach())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.back(gradient), None, None


def is_irregular(tensor: torch.Tensor) -> bool:
    """Whether it is sparse or nested."""
    return tensor.is_nested or is_sparse(tensor)


def shape_of(tensor: Any) -> tuple[int, ...] | None:
    """A nested tensor has none but its count of components, and what is no tensor has none at all."""
    if not isinstance(tensor, torch.Tensor):
        return None
    return (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """As `unwrapped`'s first, but a sparse tensor is not made dense."""
    return torch_sparse.entries(tensor)[1] if is_sparse(tensor) else unwrapped(tensor)[0]


def _inner(tensor: Any) -> tuple[dict[str, torch.Tensor], Any, bool]:
    """A wrapper's tensors, the rest of its state, and whether it is just one tensor in a wrapping."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    single = [(part.shape, part.dtype) for part in inner.values()] == [(tensor.shape, tensor.dtype)]
    return inner, context, single


def public_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Such as a weight's `main_grad`. Libraries mark tensors for their own ends with private names."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def passes_gradient(tensor: torch.Tensor) -> bool:
    """Whether a gradient to it reaches the tensors that it is taken apart into."""
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return not is_wrapper or _inner(tensor)[2]


def has_grad(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def recipe_for(value: Any, path: str, with_grad: bool = False) -> Recipe | None:
    """`with_grad` is for a function that reads `.grad`, as an optimizer does."""
    if isinstance(value, torch.Generator):
        return Seeded(str(value.device), value.get_state().numpy().tobytes())
    kind = type(value)
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_nested:
        nested = Nested.of(value.detach())
        nested.values = nested.values.detach().requires_grad_(value.requires_grad)
        return nested
    if is_sparse(value):
        try:
            return Sparse.of(value)
        except Fault as fault:
            raise UsageError(f"{path} is invalid: {fault}") from None
    if kind in (torch.Tensor, torch.nn.Parameter):
        public = public_attributes(value)
        if with_grad and has_grad(value):
            return Subclassed(torch.Tensor, value.detach(), public | {"grad": value.grad})
        if not public:
            return None
        return Subclassed(torch.Tensor, value.detach().requires_grad_(value.requires_grad), public)
    if torch.nn.parameter.is_lazy(value):
        raise UsageError(f"{path} has no shape yet: call the lazy module once before it is checked")
    if hasattr(kind, "__tensor_flatten__"):
        inner, context, single = _inner(value)
        inner = {
            name: part.detach().requires_grad_(value.requires_grad and single) for name, part in inner.items()
        }
        return Wrapped(kind, inner, context, None if single else (tuple(value.shape), value.stride()))
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UsageError(
            f"{path} is a {kind.__name__}, which has no __tensor_flatten__ to take it apart with: "
            "pass its plain tensors, and wrap them inside the function"
        )
    data = value.as_subclass(torch.Tensor).detach().requires_grad_(value.requires_grad)
    return Subclassed(kind, data, dict(vars(value)))


def unwrapped(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold an output's values."""
    if is_irregular(tensor):
        return (torch_nested if tensor.is_nested else torch_sparse).by_value(tensor)  # type: ignore[no-any-return]
    if type(tensor) is torch.Tensor:
        return [tensor]
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.as_subclass(torch.Tensor)]
    inner, _, single = _inner(tensor)
    if not single:
        return [plain for part in inner.values() for plain in unwrapped(part)]
    [name] = inner
    return unwrapped(_Rewrapping.apply(tensor, lambda x: getattr(x, name).detach(), lambda grad: grad))
