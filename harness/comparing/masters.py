"""The float32 copy of a half-precision parameter, where an optimizer or a loop keeps one out of sight."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from harness.comparing.inventory import Entry, is_rounded
from harness.oracles.op_log import tensors_in
from harness.oracles.tape import is_plain

_CASTS = ("copy", "_to_copy", "_foreach_copy")
Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]


class Masters:
    """Of one update. A master is cast down to give the parameter, and outlives the update."""

    def __init__(self, is_first: bool) -> None:
        self._is_first = is_first
        self._states: dict[int, list[torch.Tensor]] = {}
        self._sources: WeakKeyDictionary[torch.UntypedStorage, dict[Layout, None]] = WeakKeyDictionary()
        self._before: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()

    def before_op(self, name: str, args: Any, written: Sequence[torch.Tensor]) -> None:
        if name in _CASTS:
            self._note(tensors_in(args[name != "_to_copy"]))
        for tensor in filter(_is_wide, written if self._is_first else ()):
            if (storage := tensor.untyped_storage()) not in self._before:
                self._before[storage] = storage.clone()

    def note_state(self, states: Mapping[torch.Tensor, Any]) -> None:
        """An optimizer's. A kernel outside torch may do the cast."""
        for parameter, state in states.items():
            if isinstance(state, dict):
                self._states[id(parameter)] = list(filter(torch.is_tensor, state.values()))
                self._note(self._states[id(parameter)])

    def remainders(self, entry: Entry) -> list[torch.Tensor]:
        """The state of a parameter with no master that is smaller than the steps of its dtype."""
        own = entry.tensor
        alike = [x for x in self._states.get(id(own), ()) if is_narrow(own) and x.shape == own.shape]
        return [x for x in alike if x.abs().max() <= torch.finfo(own.dtype).eps * own.abs().max()]

    def _note(self, tensors: Iterable[torch.Tensor]) -> None:
        for x in filter(_is_wide, tensors):
            layout = x.dtype, int(x.storage_offset()), tuple(x.shape), x.stride()
            self._sources.setdefault(x.untyped_storage(), {})[layout] = None

    def assign(self, entries: Iterable[Entry]) -> dict[Entry, torch.Tensor]:
        """Gives each its master, if it has one. Returns what the masters held before the first update."""
        sources = [(storage, layout) for storage, layouts in self._sources.items() for layout in layouts]
        unclaimed = {(storage, layout): _tensor(storage, layout) for storage, layout in sources}
        starts = {}
        for entry in entries:
            alike = (key for key, x in unclaimed.items() if x.numel() == entry.own.numel())
            if found := next((key for key in alike if is_rounded(unclaimed[key], entry.own)), None):
                entry.master = unclaimed.pop(found).view(entry.own.shape)
                if found[0] in self._before:
                    starts[entry] = _tensor(self._before[found[0]], found[1]).view(entry.own.shape)
        return starts


def is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize < 4


def _is_wide(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize >= 4 and is_plain(tensor)


def _tensor(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    return torch.empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])
