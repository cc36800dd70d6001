"""`harness.check` and `harness.replay`: the engine for one function and one example."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from harness.adapters import isolated
from harness.adapters.request import Request, settings_for
from harness.adapters.signatures import positional_names
from harness.adapters.torch import torch_check
from harness.failures import store
from harness.helpers.saving import PathLike
from harness.model.errors import UsageError, unknown_name
from harness.model.result import Result
from harness.model.strictness import delivered
from harness.model.tree import map_leaves, require_shallow


def check(
    fn: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | str | None = None,
    dtypes: Iterable[torch.dtype | str] | None = None,
    devices: Iterable[torch.device | str] | None = None,
    checks: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    order: int = 1,
    mutates: Iterable[int | str] = (),
    precision: str | None = None,
    slack: float = 1.0,
    seed: int = 0,
    error_dir: PathLike | None = None,
    strict: bool = True,
    assume: Callable[..., Any] | None = None,
    isolate: bool | float = False,
    budget: float | None = None,
) -> Result:
    """Check the outputs and gradients of `fn(*inputs, **kwargs)`, and of variants of that example.

    Raises VerificationError if something is wrong, and Unproved if something was not compared.

    Args:
        fn: A torch or JAX function, or an `nn.Module`. Its outputs may be nested.
        *inputs: Tensors, containers and objects that hold them, and plain arguments.
        kwargs: Keyword arguments for `fn` and the reference.
        reference: The same mathematics as a plain function or module, or the name of a catalogue op. With
            None, a pass shows only that the backward is the derivative of the forward.
        dtypes: Repeat the example in each. The default is its own.
        devices: Repeat the example on each. The default is its own.
        checks: Run only these checks.
        skip: Checks, variants or tensors to leave out, such as `"vmap"` or `"gradient to w"`.
        order: The highest order of derivative to check, up to 6.
        mutates: Positions or names of the arguments that `fn` is meant to overwrite.
        precision: What the kernel computes in, if that is coarser than its dtype: `"tf32"`, `"float32"`,
            `"float16"` or `"bfloat16"`.
        slack: A factor on the bound, for a knowingly approximate kernel.
        seed: For every random choice that the check makes.
        error_dir: Where to save a failure for `replay`. By default nothing is written.
        strict: False gives a warning in place of Unproved.
        assume: A predicate with the signature of `fn`, which every variant must satisfy.
        isolate: Run in another process, so that a segfault, a hang or a dead device is a
            VerificationError. A number is the seconds after which a call counts as hung.
        budget: Seconds after which no variant starts, and a failure is explained no further.
    """
    __tracebackhide__ = True
    reference = _resolved(fn, reference)
    named = None if checks is None else _listed(checks)
    options = {"seed": seed, "precision": precision, "slack": slack, "strict": strict, "budget": budget}
    settings = settings_for(named, _listed(skip), order, **options)
    request = Request(
        fn,
        inputs,
        kwargs or {},
        reference,
        None if dtypes is None else _listed(dtypes),
        None if devices is None else list(map(str, _listed(devices))),
        _listed(mutates),
        settings,
        error_dir,
        assume,
    )
    for name, value in (*zip(positional_names(len(inputs), fn, reference), inputs), *request.kwargs.items()):
        require_shallow(value, name)
    door = _frontend(fn, _uses_jax(request)).check
    return delivered(isolated.check(request, isolate, door) if isolate else door(request), settings.strict)


def replay(
    path: PathLike,
    fn: Callable[..., Any],
    *,
    reference: Callable[..., Any] | str | None = None,
    strict: bool = True,
) -> Result:
    """Rerun the failed check on the saved inputs. Raises VerificationError while it still fails."""
    __tracebackhide__ = True
    arguments, backend = (path, fn, _resolved(fn, reference)), store.read(path).get("backend")
    door = _frontend(fn, backend == "jax").replay
    if backend == "audit":
        from harness.auditing.replaying import replay as door
    result = isolated.replay(*arguments, door) if isolated.is_fatal(path) else door(*arguments)
    return delivered(result, strict)


def _frontend(fn: Any, is_jax: bool) -> Any:
    """What has `check` and `replay` for this function. One that `harness.sharded` made brings its own."""
    if own := getattr(type(fn), "harness_frontend", None):
        return own
    return import_module("harness.adapters.jax.jax_check") if is_jax else torch_check


def _uses_jax(request: Request) -> bool:
    """Whether the example holds a JAX array, or JAX made the function. Only the caller imports JAX first."""
    if (jax := sys.modules.get("jax")) is None:
        return False
    leaves: list[Any] = []

    def visit(value: Any, _: str) -> None:
        # JAX sorts a dict's keys, and raises if it cannot.
        with suppress(TypeError, ValueError):
            leaves.extend(jax.tree.leaves(value))

    arguments = [list(request.inputs), dict(request.kwargs)]
    map_leaves(visit, arguments, whole=lambda value: type(value) not in (list, tuple, dict))
    package = type(request.fn).__module__.partition(".")[0]
    return package in ("jax", "jaxlib") or any(isinstance(leaf, jax.Array) for leaf in leaves)


def _resolved(fn: Any, reference: Any) -> Any:
    if not callable(fn):
        raise UsageError(
            f"the first argument must be the function or module to check, not a {type(fn).__name__}"
        )
    if isinstance(reference, str):
        from harness.reference import catalogue_ops

        if reference not in catalogue_ops():
            raise unknown_name("op", reference, catalogue_ops())
        return catalogue_ops()[reference]
    if reference is not None and not callable(reference):
        raise UsageError(
            f"reference must be a function, a module or a catalogue op, not a {type(reference).__name__}"
        )
    return reference


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
