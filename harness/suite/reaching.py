"""Which cases reach an ATen op, and proof that they call the kernels that a backend overrides."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from harness import engine
from harness.backends import aten_kernels
from harness.backends.aten import AtenBackend
from harness.backends.torch import TorchBackend
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError
from harness.model.settings import QUICK_CASES_PER_OP
from harness.suite.entries import Entry
from harness.suite.judging import task_for
from harness.suite.targets import Target

_MOST_NAMED = 12


def reaching(entries: Iterable[Entry], wanted: Collection[str]) -> Iterator[tuple[Entry, set[str]]]:
    """The entries whose forward or backward calls any of the overloads in `wanted`, each with those."""
    traced: dict[Any, set[str]] = {}
    for entry in entries:
        if (key := _path(entry)) not in traced:
            traced[key] = _reached(entry, wanted)
        if traced[key]:
            yield entry, traced[key]


def _path(entry: Entry) -> Any:
    """Entries that differ only in precision take the same path through ATen."""
    dtype = dtype_named(entry.dtype)
    kind = dtype.inexact, dtype.complex, dtype.name == "bool"
    return entry.op, entry.label, entry.target, entry.device, kind


def _reached(entry: Entry, wanted: Collection[str]) -> set[str]:
    backend = entry.target.backend
    if not isinstance(backend, TorchBackend):
        return set()
    # On a GPU, invalid input may leave the device unusable.
    device = "cpu" if entry.target.devices[entry.device] or entry.invalid else entry.device
    with engine.session(backend, device), _stopping_at(wanted, device, backend):
        return set(wanted) & _dispatched(entry._replace(device=device)).keys()


@contextmanager
def _stopping_at(names: Collection[str], device: str, backend: TorchBackend) -> Iterator[None]:
    """Reach the kernels without running them: a crash must happen in an item, not during collection."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("the kernel was reached")

    with ExitStack() as stack:
        if isinstance(backend, AtenBackend):
            own = [
                name for name in names if name in backend.kernels and aten_kernels.is_overridden(name, device)
            ]
            with warnings.catch_warnings(action="ignore"):
                key = aten_kernels.dispatch_key(device)
                stack.enter_context(aten_kernels.registered(dict.fromkeys(own, stop), key))
        yield


def _dispatched(entry: Entry) -> Counter[str]:
    task = task_for(entry)
    if task.declared.left_out:
        return Counter()
    call = task.call if task.wants_gradients else task.call.with_wrt(())
    if isinstance(task.backend, AtenBackend):
        return task.backend.dispatched(task.fn, call, "forms" in task.settings.checks)
    return aten_kernels.dispatched(TorchBackend(), task.fn, call)


def require_calls(target: Target, entries: Sequence[Entry], whole: bool) -> dict[str, str]:
    """Refuse a run in which an overridden kernel would never be called, as torch's would pass in its place.

    Unless the run is the `whole` suite, this is asked only of the kernels whose ops it reaches.
    Returns the other kernels that are not called, with the reason.
    """
    backend = target.backend
    assert isinstance(backend, AtenBackend)
    # Another host has the device, and answers for it.
    if any(target.devices.values()):
        return {}
    waived = backend.waived
    uncalled, bypassed = set(backend.kernels), set[str]()
    for entry in _in_probing_order(entries, backend.kernels, whole):
        with engine.session(backend, entry.device):
            met = uncalled & _dispatched(entry).keys()
            called = {name for name in met if aten_kernels.is_overridden(name, entry.device)}
        uncalled, bypassed = uncalled - called, (bypassed | met) - called
        if uncalled <= waived and len(uncalled) < len(backend.kernels):
            break
    due = uncalled if whole or (len(uncalled) == len(backend.kernels) and not bypassed) else bypassed
    if idle := sorted(due - waived):
        lines = [f"{name}: 0 calls; {_why(name, name in bypassed, backend, target, whole)}" for name in idle]
        headline = f"backend {target.spec} overrides kernels that this run would never call:"
        raise UsageError("\n  ".join([headline, *_first_few(lines)]))
    not_run = dict.fromkeys(sorted(uncalled & waived), f"{backend.name} lists it as `untested`")
    if others := sorted(uncalled - waived):
        not_run[", ".join(_first_few(others))] = "overridden, but not seen to be called by this selection"
    return not_run


def _in_probing_order(entries: Sequence[Entry], kernels: Sequence[str], whole: bool) -> list[Entry]:
    """One entry for each valid case and device: every op's first case, then every op's second, and so on."""
    chosen: dict[Any, Entry] = {}
    for entry in sorted(entries, key=lambda entry: entry.dtype != "float32"):
        if not entry.invalid:
            chosen.setdefault(_path(entry), entry)
    names, counts, ranked = " ".join(kernels), Counter[tuple[str, str]](), []
    for entry in chosen.values():
        op = entry.op
        counts[op, entry.device] += 1
        if whole or counts[op, entry.device] <= QUICK_CASES_PER_OP:
            ranked.append(((counts[op, entry.device], op not in names), entry))
    return [entry for _, entry in sorted(ranked, key=lambda pair: pair[0])]


def _first_few(names: list[str]) -> list[str]:
    left_out = len(names) - _MOST_NAMED
    return [*names[:_MOST_NAMED], f"and {left_out} more"] if left_out > 0 else names


def _why(name: str, bypassed: bool, backend: AtenBackend, target: Target, whole: bool) -> str:
    if bypassed:
        keys = backend.dispatch_key or " and ".join(aten_kernels.foreign_keys(name)) or "no key"
        needed = " or ".join(map(aten_kernels.dispatch_key, target.devices))
        return f"it is registered under {keys}, and torch's own kernel answers for {needed}"
    if whole:
        return "no case reaches it: write one, or name it in `untested`"
    return "the cases and checks that were selected do not reach it"
