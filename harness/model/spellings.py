"""The ways to spell one call of an op: with PyTorch's names and positions, or with the op's own."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, get_args


class Spelling:
    """A list of parameters, such as "input, dim, _stacklevel=..., dtype=None", mapped onto an op's own.

    `name:own` renames one, and `input` is the op's `x`. A parameter that the op lacks comes with the one
    value at which the op has the same meaning, or with `...` if it never changes the result.
    """

    def __init__(self, text: str, signature: inspect.Signature) -> None:
        self.signature, self.own = signature, signature.parameters
        self.names: list[str] = []
        self.renamed: dict[str, str] = {"input": "x"} if "x" in self.own and "input" not in self.own else {}
        self.fixed: dict[str, Any] = {}
        for entry in filter(None, text.replace(" ", "").split(",")):
            names, _, value = entry.partition("=")
            name, _, own = names.partition(":")
            self.names.append(name)
            if own:
                self.renamed[name] = own
            if value:
                self.fixed[name] = ast.literal_eval(value)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, under the op's own names."""
        if len(args) > len(self.names):
            raise TypeError(f"too many positional arguments: {len(args)}, for {', '.join(self.names)}")
        bound = {}
        for name, value in [*zip(self.names, args), *kwargs.items()]:
            if name in self.fixed:
                if not _means(value, self.fixed[name]):
                    raise TypeError(
                        f"the catalogue op takes {name} only as {self.fixed[name]}, not {value!r}"
                    )
            elif (own := self.renamed.get(name, name)) in bound:
                raise TypeError(f"multiple values for argument {name!r}")
            else:
                bound[own] = value
        self.signature.bind(**bound)
        return bound

    def suits(self, args: Sequence[Any]) -> bool:
        """Whether flags and words land on parameters of their kind, which is what tells spellings apart."""
        for name, value in zip(self.names, args):
            kind = self.own[name].annotation if name in self.own else type(value)
            if kind in (bool, str) and not isinstance(value, kind):
                return False
            if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
                return False
        return True


def _means(value: Any, fixed: Any) -> bool:
    if fixed is None or fixed is ...:
        return fixed is ... or value is None
    return isinstance(value, int | float) and value == fixed


def by_name(spellings: Sequence[Spelling], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by the first spelling that suits them. If none does, the first one has the last word."""
    for spelling in spellings:
        if spelling.suits(args):
            try:
                return spelling.bind(args, kwargs)
            except TypeError:
                continue
    return spellings[0].bind(args, kwargs)
