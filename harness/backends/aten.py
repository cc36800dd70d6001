"""Stock PyTorch with some ATen kernels overridden, as an op library or an out-of-tree device does."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from harness.backends import aten_kernels
from harness.backends.aten_forms import FORMS, Substituting, functional_of, is_in_place
from harness.backends.built_in import KNOWN
from harness.backends.protocol import Arrays, Run
from harness.backends.torch import TorchBackend
from harness.backends.torch_ops import stock_ops
from harness.model.call import Call
from harness.model.errors import UsageError


class AtenBackend(TorchBackend):
    """Subclass this. Every op of the catalogue runs as stock PyTorch's, and so reaches your kernels."""

    # ATen name to kernel, which the harness registers while an item runs. Or the names of kernels that
    # your own code registers. None stands for every kernel that it has registered.
    overrides: Mapping[Any, Callable[..., Any]] | Collection[Any] | None = None
    # Where the harness registers them. None is the key of the device that runs.
    dispatch_key: str | None = None
    # Overridden kernels that no case is expected to call.
    untested: Collection[str] = ()
    known_issues = KNOWN / "torch.toml"
    overrides_kernels = True
    _form: Substituting | None = None

    def __init__(self) -> None:
        self.ops = {**stock_ops(), **self.ops}
        self._given = self._given_kernels()
        # The overloads that are overridden.
        self.kernels = self._overridden()
        self.waived = {overload for name in self.untested for overload in aten_kernels.overloads(name)}

    def _given_kernels(self) -> dict[str, Callable[..., Any]]:
        given = self.overrides if isinstance(self.overrides, Mapping) else {}
        for name, kernel in given.items():
            if not callable(kernel):
                raise UsageError(f"the override of {name} is a {type(kernel).__name__}, not a function")
        return {aten_kernels.one_overload(name): kernel for name, kernel in given.items()}

    def _overridden(self) -> list[str]:
        if isinstance(self.overrides, Mapping):
            found = list(self._given)
        elif self.overrides is None:
            found = list(filter(aten_kernels.foreign_keys, aten_kernels.all_ops()))
        else:
            names = [self.overrides] if isinstance(self.overrides, str) else self.overrides
            found = [overload for name in names for overload in _registered_overloads(name)]
        if not found:
            raise UsageError(f"it overrides no ATen kernel: list them in `overrides`, or {_REGISTER}")
        return found

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        with super().session(device), ExitStack() as stack:
            if self._given:
                key = self.dispatch_key or aten_kernels.dispatch_key(device)
                # Torch warns that a kernel is being overridden.
                with warnings.catch_warnings(action="ignore"):
                    stack.enter_context(aten_kernels.registered(self._given, key))
            yield

    def forward(self, fn: Any, call: Call) -> Run:
        form = self._form
        if form is None:
            return super().forward(fn, call)
        # Only without autograd does a composite op arrive whole, to be replaced by its form.
        with torch.inference_mode(not call.wrt), form:
            run = super().forward(fn, call)

        def pullback(cotangents: Arrays) -> Arrays:
            with form:
                return run.pullback(cotangents)  # type: ignore[misc]

        return run._replace(pullback=pullback)

    @cached_property
    def forms(self) -> dict[str, dict[str, str]]:
        """By the name of each form that is overridden: the functional overloads, and their stand-ins."""
        pairs = [(functional, name) for name in self.kernels if (functional := functional_of(name))]
        found = {
            variant: {functional: name for functional, name in pairs if is_in_place(name) == form.in_place}
            for variant, form in FORMS.items()
        }
        return {variant: kernels for variant, kernels in found.items() if kernels}

    @contextmanager
    def in_form(self, variant: str) -> Iterator[Substituting]:
        """While entered, `forward` and its pullback go through the overridden kernels of that form."""
        self._form = Substituting(self.forms.get(variant, {}), FORMS[variant], self.is_unsupported)
        try:
            yield self._form
        finally:
            self._form = None

    def dispatched(self, fn: Any, call: Call, forms: bool) -> Counter[str]:
        """The calls of every ATen op, stock or overridden."""
        counts = aten_kernels.dispatched(self, fn, call)
        for variant, kernels in self.forms.items() if forms else ():
            if not FORMS[variant].strided and not counts.keys().isdisjoint(kernels):
                with self.in_form(variant):
                    for wrt in {call.wrt, ()}:
                        counts |= aten_kernels.dispatched(self, fn, call.with_wrt(wrt))
        return counts

    def kernel_calls(self, fn: Any, call: Call, forms: bool) -> dict[str, int]:
        counts = self.dispatched(fn, call, forms)
        called = (name for name in self.kernels if counts[name])
        return {name: counts[name] for name in called if aten_kernels.is_overridden(name, call.device)}


_REGISTER = "register them when the backend's file is imported, and keep their torch.library.Library alive"


def _registered_overloads(name: Any) -> list[str]:
    if found := list(filter(aten_kernels.foreign_keys, aten_kernels.overloads(name))):
        return found
    raise UsageError(f"`overrides` names {name}, but only torch has kernels for it: {_REGISTER}")
