"""The torch bindings under `torch.compile`, with proof on every call that compiled code ran."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any
from unittest import mock

import torch

from harness import torch_private
from harness.backends.built_in import BuiltInBackend
from harness.backends.inductor_batches import batched_kernels
from harness.backends.protocol import Arrays
from harness.backends.torch import TorchBackend
from harness.backends.torch_ops import stock_ops
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.tree import flatten_outputs

# Every layout and shape of an item compiles a graph of its own.
_GRAPHS_PER_ITEM = 1024


class _Compiled(Exception):
    """Ends a call that was only to be compiled."""


class CountingInductor:
    """Inductor as a compiler for Dynamo, counting the calls of the graphs that it has compiled."""

    def __init__(self) -> None:
        self.calls = 0
        self.only_compiles = False

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        compiled = torch_private.lookup_backend("inductor")(graph, inputs)

        def counted(*tensors: torch.Tensor) -> Any:
            if self.only_compiles:
                raise _Compiled
            self.calls += 1
            return compiled(*tensors)

        return counted


_inductor = CountingInductor()


def _call(fn: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    # Dynamo skips a frame that belongs to torch, but inlines it into one that does not.
    return fn(*args, **kwargs)


# Dynamo keeps graphs by code object, so each call that was compiled ahead has a `_call` of its own.
_prepared: dict[Hashable, Callable[..., Any]] = {}


def _key(call: Call) -> Hashable:
    return call.op, call.device, *((array.shape, array.dtype) for array in call.arrays)


class CompiledTorch(BuiltInBackend, TorchBackend):
    """The built-in backend `torch-compile`. A subclass that lists `ops` has its own functions compiled."""

    _stock_name, _stock_ops = "torch-compile", staticmethod(stock_ops)
    level = "quick"
    compiles = True

    def prepare(self, calls: Iterable[tuple[Any, Call]]) -> None:
        while _prepared:
            torch_private.remove_from_cache(_prepared.popitem()[1])
        with batched_kernels(), mock.patch.object(_inductor, "only_compiles", True):
            for fn, call in calls:
                _prepared.setdefault(_key(call), FunctionType(_call.__code__.replace(), globals()))
                # What fails here fails again in its own item, which reports it.
                with self.session(call.device), suppress(Exception):
                    self.forward(fn, call)

    def apply(self, fn: Any, call: Call, tensors: Sequence[torch.Tensor]) -> list[Any]:
        # With a graph break, part of the op would run eagerly and pass in the compiler's name.
        entry = _prepared.get(_key(call), _call)
        compiled = torch.compile(entry, backend=_inductor, fullgraph=True, dynamic=False)
        before = _inductor.calls
        try:
            outputs = compiled(fn, *call.bind(tensors))
        except torch_private.BackendCompilerFailed as error:
            # Its first line names only the compiler.
            raise error.inner_exception from None
        if _inductor.calls == before:
            raise NotImplementedError(
                "no compiled graph ran: the op does nothing here, or Dynamo is disabled"
            )
        return flatten_outputs(outputs)

    def jvp(self, fn: Any, call: Call, tangents: Sequence[Array]) -> Arrays:
        raise NotImplementedError("compiled graphs have no forward mode")

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        raise NotImplementedError("compiled graphs have no double backward")

    def is_unsupported(self, error: Exception) -> bool:
        untraceable = (torch_private.DynamoUnsupported, torch_private.DynamoUserError)
        return isinstance(error, untraceable) or super().is_unsupported(error)

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        limits = {"recompile_limit": _GRAPHS_PER_ITEM, "accumulated_recompile_limit": _GRAPHS_PER_ITEM}
        with (
            super().session(device),
            torch_private.dynamo_config.patch(limits | {"suppress_errors": False}),
            # A backward that reuses its saved buffers cannot be called twice.
            torch_private.functorch_config.patch(donated_buffer=False),
        ):
            try:
                yield
            finally:
                torch_private.remove_from_cache(_call)

    def echo(self, array: Array, device: str) -> tuple[Array, str | None]:
        # The transfer is the same as in eager mode, and a compilation per dtype would cost seconds.
        return TorchBackend().echo(array, device)
