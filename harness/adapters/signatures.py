"""What the signatures of a function and its reference say about their arguments."""

import inspect
from typing import Any

import torch

from harness.model.op import Op


def _parameters(fn: Any) -> list[inspect.Parameter]:
    owner = getattr(fn, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    target = owner.forward if is_function else fn.forward if isinstance(fn, torch.nn.Module | Op) else fn  # type: ignore[union-attr]
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return []
    if not is_function:
        return parameters
    # `apply` takes no keywords, and no context.
    return [param.replace(default=param.empty) for param in parameters if param.name != "ctx"]


def positional_names(count: int, *functions: Any) -> list[str]:
    named = ([p.name for p in _parameters(fn) if p.kind <= p.POSITIONAL_OR_KEYWORD] for fn in functions)
    best = max(named, key=lambda names: min(len(names), count))
    return best[:count] + [f"input {at}" for at in range(len(best), count)]


def shared_defaults(fn: Any, reference: Any, given: int) -> dict[str, Any]:
    """The plain defaults that both sides have, spelt out so that they are varied too."""

    def flags(function: Any) -> set[tuple[str, Any]]:
        return {
            (param.name, param.default)
            for at, param in enumerate(_parameters(function))
            if param.kind == param.KEYWORD_ONLY or (at >= given and param.kind != param.POSITIONAL_ONLY)
            if _is_plain(param.default)
        }

    return dict(sorted(flags(fn) & flags(fn if reference is None else reference), key=str))


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, type(None))


def taken_by(fn: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Those that it has a parameter for. A predicate need not list the defaults that were spelt out."""
    parameters = _parameters(fn) if keywords else []
    if any(param.kind == param.VAR_KEYWORD for param in parameters):
        return keywords
    return {param.name: keywords[param.name] for param in parameters if param.name in keywords}


def accepts(fn: Any, count: int, keywords: list[str]) -> bool:
    """Whether it takes that many arguments by position, and those by keyword."""
    try:
        inspect.Signature(_parameters(fn)).bind(*range(count), **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return False
    return True
