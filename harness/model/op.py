"""An op: a float64 forward, its hand-written VJP, and what makes an answer right."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np

from harness.model.call import Call
from harness.model.dtypes import FLOATS, Array, dtype_named, dtype_of
from harness.model.ragged import Ragged
from harness.model.spellings import Spelling, by_name
from harness.model.tree import Slot

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Op:
    """Made by `@op`. In `signature`, as a backend is called, only the leading tensors are positional.

    Anyone else may also call it as they would PyTorch's function: see `in_pytorch`.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        name: str | None,
        dtypes: Sequence[str],
        exact: bool,
        random: bool,
        mutates: Sequence[str],
    ) -> None:
        self.forward = forward
        self.name = name or forward.__name__
        self.family = forward.__module__.rpartition(".")[2]
        self.signature = inspect.signature(forward)
        self.dtypes = tuple(dtype_named(dtype).name for dtype in dtypes)
        self.exact = exact
        self.random = random
        self.mutates = tuple(mutates)
        self.vjp_rule: Callable[..., Any] | None = None
        self.properties_rule: Callable[..., None] | None = None
        self.follow_rule: Callable[..., Any] | None = None
        self.__doc__ = forward.__doc__
        parameters = self.signature.parameters.values()
        self._positional = [arg.name for arg in parameters if arg.kind == arg.POSITIONAL_OR_KEYWORD]
        self._variadic = next((arg.name for arg in parameters if arg.kind == arg.VAR_POSITIONAL), None)
        self._defaults = {arg.name: arg.default for arg in parameters if arg.default is not arg.empty}
        named = [arg.name for arg in parameters if arg.kind != arg.VAR_KEYWORD]
        self._keywords = frozenset(named) - {*self._positional}
        self.spellings = [Spelling(", ".join(named), self.signature)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_arranged(args, kwargs):
            leading, kwargs = self.arrange(args, kwargs)
            args = tuple(leading)
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def differentiable(self) -> bool:
        return self.vjp_rule is not None

    def vjp(self, rule: Rule) -> Rule:
        """Register `rule(g, y, *arguments)`, which gets every argument, defaults included.

        `g` and `y` are tuples if the op has several outputs. It returns the first argument's gradient, a
        tuple in the order of the signature, or a dict by name. Broadcast axes are summed afterwards.
        """
        self.vjp_rule = rule
        return rule

    def properties(self, rule: Rule) -> Rule:
        """Register `rule(actual, *arguments)`, which raises AssertionError unless `actual` is right."""
        self.properties_rule = rule
        return rule

    def follow(self, rule: Rule) -> Rule:
        """Register `rule(actual, *arguments)` for an op with several right answers.

        It stands in for the forward, and makes the free choices (indices, signs, a mask) as `actual` did.
        """
        self.follow_rule = rule
        return rule

    def argument_names(self, count: int) -> list[str]:
        """The names of the first `count` positional arguments."""
        extra = [f"{self._variadic}[{index}]" for index in range(count - len(self._positional))]
        return self._positional[:count] + extra

    def is_arranged(self, call: Call) -> bool:
        return self._is_arranged(call.args, call.kwargs)

    def _is_arranged(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        fits = len(args) <= len(self._positional) and kwargs.keys() <= self._keywords
        return fits or bool(self._variadic)

    def arranged(self, call: Call) -> Call:
        """`call` with its arguments as a backend gets them, however they were spelled."""
        if self.is_arranged(call):
            return call
        args, kwargs = self.arrange(call.args, call.kwargs)
        return replace(call, args=tuple(args), kwargs=kwargs)

    def arrange(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as a backend gets them: leading tensors by position, the rest by keyword."""
        if not self._is_arranged(args, kwargs):
            args, kwargs = (), by_name(self.spellings, args, kwargs)
        self.signature.bind(*args, **kwargs)
        args, kwargs = list(args), dict(kwargs)
        while any(name in kwargs for name in self._positional[len(args) :]):
            name = self._positional[len(args)]
            args.append(kwargs.pop(name, self._defaults.get(name)))
        return args, kwargs

    def all_arguments(self, call: Call, arrays: Sequence[Array]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = call.bind(arrays)
        kwargs = self._defaults | kwargs
        given = [kwargs.pop(name, None) for name in self._positional]
        return args + given[len(args) :], kwargs

    def gradients(
        self, call: Call, arrays: Sequence[Array], result: Any, cotangents: Sequence[Any]
    ) -> list[Array]:
        """The VJP for each of `call.wrt`, given the forward's `result` and one cotangent per flat output."""
        assert self.vjp_rule is not None
        args, kwargs = self.all_arguments(call, arrays)
        returned = self.vjp_rule(shaped_like(result, cotangents), result, *args, **kwargs)
        if not isinstance(returned, dict):
            in_order = returned if isinstance(returned, tuple) else [returned]
            returned = dict(zip(self.signature.parameters, in_order))
        templates = dict(zip(self._positional, call.args)) | call.kwargs
        if self._variadic:
            templates[self._variadic] = call.args[len(self._positional) :]
        totals: dict[int, Array] = {}
        for name, gradient in returned.items():
            _collect(templates.get(name), gradient, call.wrt, arrays, totals)
        return [totals[index] if index in totals else np.zeros_like(arrays[index]) for index in call.wrt]


def in_pytorch(*parameters: str) -> Callable[[Op], Op]:
    """Give an op the parameters of PyTorch's function, one `Spelling` for each overload, if they differ."""

    def spell(made: Op) -> Op:
        own = made.spellings[-1]
        made.spellings[:0] = [Spelling(text, made.signature) for text in parameters]
        # A keyword means the same in whichever order the arguments before it come.
        own.renamed, own.fixed = made.spellings[0].renamed, made.spellings[0].fixed
        return made

    return spell


def shaped_like(result: Any, flat: Sequence[Any]) -> Any:
    """A flat list of outputs, or of their cotangents, in the form that the forward returned."""
    if isinstance(result, Ragged):
        return result.with_data(flat[0])
    return tuple(flat) if isinstance(result, tuple | list) else flat[0]


def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Sum a gradient over the axes along which an input of `shape` was broadcast."""
    if np.shape(gradient) == shape:
        return gradient
    if np.ndim(gradient) > len(shape):
        gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    stretched = tuple(axis for axis in range(-np.ndim(gradient), 0) if shape[axis] == 1)
    return np.broadcast_to(np.sum(gradient, stretched, keepdims=True), shape, subok=True)


def _collect(
    template: Any, gradient: Any, wanted: Sequence[int], arrays: Sequence[Array], totals: dict[int, Array]
) -> None:
    if gradient is None:
        return
    if isinstance(template, Ragged):
        template = template.data
        gradient = gradient.data if isinstance(gradient, Ragged) else gradient
    if isinstance(template, list | tuple):
        for item, part in zip(template, gradient):
            _collect(item, part, wanted, arrays, totals)
    elif isinstance(template, Slot) and template.index in wanted:
        array = arrays[template.index]
        part = unbroadcast(gradient if dtype_of(array).complex else np.real(gradient), array.shape)
        totals[template.index] = totals[template.index] + part if template.index in totals else part


@overload
def op(forward: Callable[..., Any], /) -> Op: ...
@overload
def op(
    *,
    name: str | None = None,
    dtypes: Sequence[str] = FLOATS,
    exact: bool = False,
    random: bool = False,
    mutates: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    forward: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    dtypes: Sequence[str] = FLOATS,
    exact: bool = False,
    random: bool = False,
    mutates: Sequence[str] = (),
) -> Any:
    """Make an Op of a NumPy forward.

    Floating inputs arrive as float64 or complex128, and such outputs are expected back in the working dtype.
    Integer and boolean outputs are expected in the dtype that the forward gives. An `exact` op only moves
    or selects data, so its outputs must match bit for bit. A `random` op is judged by its properties.
    `mutates` names the arguments that an implementation may overwrite.
    """
    if forward is None:
        return lambda forward: Op(forward, name, dtypes, exact, random, mutates)
    return Op(forward, name, dtypes, exact, random, mutates)
