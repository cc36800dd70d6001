"""The door for JAX functions. It imports JAX only once the caller has."""

import sys
from contextlib import suppress
from typing import Any

from harness.adapters.request import Request
from harness.helpers.saving import PathLike
from harness.model.result import Result
from harness.model.tree import map_leaves


def applies(request: Request) -> bool:
    """Whether the example holds a JAX array, or the function is one that JAX has made."""
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    leaves: list[Any] = []

    def visit(value: Any, _: str) -> None:
        # JAX sorts a dict's keys, and raises if it cannot.
        with suppress(TypeError, ValueError):
            leaves.extend(jax.tree.leaves(value))

    map_leaves(visit, [list(request.inputs), dict(request.kwargs)], "", lambda each: not _is_plain(each))
    if any(isinstance(each, jax.Array) for each in leaves):
        return True
    return type(request.fn).__module__.partition(".")[0] in ("jax", "jaxlib")


def _is_plain(value: Any) -> bool:
    return type(value) in (list, tuple, dict)


def check(request: Request) -> Result:
    from harness.adapters.jax import jax_functions

    return jax_functions.check(request)


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    from harness.adapters.jax import jax_functions

    return jax_functions.replay(path, fn, reference)
