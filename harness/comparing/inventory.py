"""The models, parameters and buffers of a run, under the names that they have without wrappers."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

from harness.model.errors import UsageError
from harness.oracles.tape import is_plain
from harness.torch_private import memory_of

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(eq=False)
class Entry:
    """A parameter or a buffer. A tied one has several names."""

    key: int
    held: torch.Tensor | tuple[nn.Module, str]
    names: list[str] = field(default_factory=list)
    model: int = -1
    # Whether its model takes part in the training. A template or an average of weights does not.
    active: bool = True
    # The copy that the optimizer updates in its place.
    master: torch.Tensor | None = None
    digest: int | None = None

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.held, torch.Tensor)

    @property
    def own(self) -> torch.Tensor:
        """A buffer may be rebound, so it is looked up each time."""
        tensor = self.held if isinstance(self.held, torch.Tensor) else getattr(*self.held)
        return torch.empty(0) if tensor is None else tensor

    @property
    def tensor(self) -> torch.Tensor:
        return self.own if self.master is None else self.master


@dataclass(frozen=True)
class Part:
    """A module, without its code."""

    name: str
    kind: str
    model: int
    # The keys of its parameters, and of those in the modules inside it.
    keys: frozenset[int]


class Inventory:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.parts: dict[nn.Module, Part] = {}
        # Each module that was made or called, in order, and whether it was called.
        self.modules: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        # Tensors that took a gradient in a forward, by id. A model may be made of these alone.
        self.leaves: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        # By id: the order in which a forward first read them.
        self.read: dict[int, int] = {}
        self._clock = count()
        self._known: dict[object, Entry] = {}
        self._first_digests: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()
        self._models: list[nn.Module] = []

    def note_read(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self.leaves:
            self.leaves[id(leaf)], self.read[id(leaf)] = leaf, next(self._clock)

    def note_buffers(self) -> None:
        """Before the first forward, to tell later which of them training changes."""
        for module in {inner for root in self._roots() for inner in root.modules()}:
            buffers = module.named_buffers(recurse=False)
            self._first_digests[module] = {name: digest(x) for name, x in buffers if _has_values(x)}

    def refresh(self) -> None:
        """A model is named once it is first seen here, when a backward begins."""
        for root in self._roots():
            if root in self._models:
                continue
            self._models.append(root)
            trains = any(x.grad is not None for x in root.parameters() if x.is_leaf)
            active = trains or any(self.modules.get(module) for module in root.modules())
            self._add(root, "", len(self._models) - 1, active)

    def entry_for(self, tensor: torch.Tensor) -> Entry | None:
        """For a tensor that is being updated. None for an optimizer's own, such as a flat buffer."""
        entry = self._known.get(id(tensor))
        if (entry is None or not entry.active) and (original := self._copied_in(tensor, entry)):
            original.master, self._known[id(tensor)] = tensor, original
            self.entries = [other for other in self.entries if other is not entry]
            return original
        if entry is None and (id(tensor) in self.leaves or not self._models):
            if any(other.model >= 0 and memory_of(other.own) == memory_of(tensor) for other in self.entries):
                return None
            entry = self._entry(id(tensor), tensor)
            entry.names.append(f"parameter {sum(other.model < 0 for other in self.entries) - 1}")
        if entry:
            entry.active = True
        return entry

    def trainable(self) -> list[torch.Tensor]:
        owned = {id(entry.own): entry.own for entry in self.entries if entry.is_parameter}
        return [
            tensor
            for tensor in (owned | dict(self.leaves)).values()
            if tensor.requires_grad and is_plain(tensor)
        ]

    def _copied_in(self, master: torch.Tensor, own: Entry | None) -> Entry | None:
        """The parameter that is this tensor, rounded. Only a wider master may be in a model, or be read."""
        is_apart = own is None and id(master) not in self.leaves
        for entry in (entry for entry in self.entries if entry.active and entry.master is None):
            copy = entry.own
            fits = copy.requires_grad and copy.shape == master.shape
            if fits and (is_apart or copy.itemsize < master.itemsize) and is_rounded(master, copy):
                return entry
        return None

    def _roots(self) -> list[nn.Module]:
        """Those that were called come first, and name what they share with others."""
        # A module that is still being made or copied may have no children to ask for.
        modules = [module for module in self.modules if "_modules" in vars(module)]
        inner = {child for module in modules for child in module.children()}
        roots = [module for module in modules if module not in inner]
        inner = {below for root in roots for child in root.children() for below in child.modules()}
        roots = [root for root in roots if root not in inner]
        return sorted(roots, key=lambda root: not any(map(self.modules.get, root.modules())))

    def _add(self, module: nn.Module, name: str, model: int, active: bool) -> frozenset[int]:
        keys, is_wrapper = set[int](), False
        for attribute, tensor in _own_tensors(module):
            full = f"{name}.{attribute}".lstrip(".")
            if not is_plain(tensor):
                raise UsageError(f"{full} is a {type(tensor).__name__}, and compare reads only plain tensors")
            if isinstance(tensor, nn.Parameter):
                keys.add((entry := self._entry(id(tensor), tensor)).key)
            else:
                entry = self._entry((id(module), attribute), (module, attribute))
                entry.digest = self._first_digests.get(module, {}).get(attribute, entry.digest)
            if entry.model in (-1, model):
                entry.model, entry.active = model, active
                entry.names.append(full)
        for attribute, child in module.named_children():
            wraps = attribute in _WRAPPED or isinstance(module, _PARALLEL)
            keys |= self._add(child, name if wraps else f"{name}.{attribute}".lstrip("."), model, active)
            is_wrapper |= wraps
        if not is_wrapper:
            self.parts.setdefault(module, Part(name, type(module).__name__, model, frozenset(keys)))
        return frozenset(keys)

    def _entry(self, identity: object, held: torch.Tensor | tuple[nn.Module, str]) -> Entry:
        if identity not in self._known:
            entry = self._known[identity] = Entry(len(self._known), held)
            entry.digest = digest(entry.own)
            self.entries.append(entry)
        return self._known[identity]


def digest(tensor: torch.Tensor) -> int:
    """Equal for equal bits."""
    dense = tensor.detach().to_dense().contiguous().reshape(-1)
    return zlib.crc32(dense.view(torch.uint8).cpu().numpy().data) if dense.numel() else 0


def is_rounded(wide: torch.Tensor, narrow: torch.Tensor) -> bool:
    first, second = wide.detach().reshape(-1), narrow.detach().reshape(-1)
    return all(torch.equal(first[:size].to(second), second[:size]) for size in (16, None))


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A wrapper may list its module's parameters as its own, so it is asked as a plain module."""
    for listing in (nn.Module.named_parameters, nn.Module.named_buffers):
        tensors = listing(module, recurse=False, remove_duplicate=False)
        yield from ((name, tensor) for name, tensor in tensors if _has_values(tensor))


def _has_values(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout == torch.strided
