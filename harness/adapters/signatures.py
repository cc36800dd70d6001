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
    # `apply` takes no keywords, and no context.
    return (
        [each.replace(default=each.empty) for each in parameters if each.name != "ctx"]
        if is_function
        else parameters
    )


def positional_names(count: int, *functions: Any) -> list[str]:
    named = (
        [each.name for each in _parameters(fn) if each.kind <= each.POSITIONAL_OR_KEYWORD] for fn in functions
    )
    best = max(named, key=lambda names: min(len(names), count))
    return best[:count] + [f"input {at}" for at in range(len(best), count)]


def shared_defaults(fn: Any, reference: Any, given: int) -> dict[str, Any]:
    """Flags and floats left at a default that both sides have, spelt out so that they are varied too."""

    def flags(function: Any) -> set[tuple[str, Any]]:
        by_keyword = (
            each
            for at, each in enumerate(_parameters(function))
            if at >= given or each.kind == each.KEYWORD_ONLY
        )
        return {
            (each.name, each.default)
            for each in by_keyword
            if type(each.default) in (bool, float) and each.kind != each.POSITIONAL_ONLY
        }

    return dict(sorted(flags(fn) & flags(fn if reference is None else reference)))


def accepts(fn: Any, count: int, keywords: list[str]) -> bool:
    """Whether it takes that many arguments by position, and those by keyword."""
    try:
        inspect.Signature(_parameters(fn)).bind(*range(count), **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return False
    return True
