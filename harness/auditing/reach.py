"""All that some Python code can read or change, through its closures, globals and attributes."""

import array
import ctypes
import gc
import io
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.adapters.torch.captures import LIBRARIES, names_in
from harness.auditing.reading import address
from harness.model import objects

_MOST_OBJECTS, _LARGEST_BUFFER = 200_000, 1 << 26
# Their objects hold caches and handles, and nothing of the step's.
_MACHINERY = tuple("harness. triton. _pytest. torch._ torch.distributed. torch.fx. torch.library".split())
_ATOMS = (type(None), bool, float, complex, str, bytes, torch.dtype, torch.device)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Variable(NamedTuple):
    """Something that can be read and put back. What is read is a tuple, if tensors can be in it."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class Reach:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.variables: list[Variable] = []
        # By path, nearest first. A tensor has as many as lead to it.
        self.tensors: dict[str, torch.Tensor] = {}
        self.modules: list[torch.nn.Module] = []
        # What the code names, and cannot be put back once it has advanced.
        self.iterators: list[str] = []
        self._seen: dict[Any, Any] = {}
        # The attributes and globals that the code names.
        self._names: set[str] = set()
        self._namespaces: list[tuple[ModuleType, str]] = []
        self._own = {getattr(root, "__module__", None) for root in roots.values()}
        self._pending = deque((value, path) for path, value in roots.items())
        while self._pending and len(self._seen) < _MOST_OBJECTS:
            self._visit(*self._pending.popleft())
            for module, path in () if self._pending else list(self._namespaces):
                self._globals(vars(module), self._names, path)
        self.iterators = [path for path in self.iterators if path.rpartition(".")[2] in self._names]

    @property
    def nearest_paths(self) -> dict[int, str]:
        """By the id of each tensor, nearest first."""
        paths: dict[int, str] = {}
        for path, tensor in self.tensors.items():
            paths.setdefault(id(tensor), path)
        return paths

    def _add(self, value: Any, path: str) -> None:
        if type(value) not in _ATOMS:
            self._pending.append((value, path))

    def _visit(self, value: Any, path: str) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            while path in self.tensors:
                path += "'"
            self.tensors[path] = value
        if kind is int:
            self._add(_tensor_at(value), path)
        elif issubclass(kind, tuple):
            for index, item in enumerate(value):
                self._add(item, f"{path}[{index}]")
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._open(value, kind, path)

    def _open(self, value: Any, kind: type, path: str) -> None:
        if variable := variable_of(value):
            self.variables.append(variable)
        if kind is FunctionType:
            self._function(value, path)
        elif kind in (MethodType, staticmethod, classmethod, property) or issubclass(kind, partial):
            for name in ("__self__", "__func__", "fget", "func", "args", "keywords"):
                self._add(getattr(value, name, None), path)
        elif issubclass(kind, ModuleType):
            if self._is_own(value.__name__):
                self._namespaces.append((value, path))
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, ctypes.c_void_p | ctypes._Pointer):
            self._add(ctypes.cast(value, ctypes.c_void_p).value, path)
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self.iterators.append(path)
        elif issubclass(kind, torch.Tensor):
            self._add(value.grad if value.is_leaf else None, f"{path}.grad")
            self._attributes(value, path)
        elif issubclass(kind, torch.nn.Module) or not str(kind.__module__).startswith(_MACHINERY):
            self._instance(value, kind, path)

    def _instance(self, value: Any, kind: type, path: str) -> None:
        for key, item in objects.items(value):
            label = f".{key}" if type(key) is str else f"[{key if type(key) is int else ''}]"
            self._add(item, (path + label).lstrip("."))
        if issubclass(kind, torch.nn.Module):
            self.modules.append(value)
        if objects.blank(kind) is not None or not objects.is_standard(kind):
            self._attributes(value, path)
            self._add(kind, path)
        elif hasattr(kind, "cache_info"):
            self._add(getattr(value, "__wrapped__", None), path)

    def _attributes(self, value: Any, path: str) -> None:
        table = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
        if type(table) is dict:
            self.variables.append(_table(table))
        for name, item in objects.attributes(value).items():
            if name not in (table or ()):
                put = partial(objects.set_attribute, value, name)
                self.variables.append(_single(partial(getattr, value, name, None), put))
            self._add(item, path if name in _MODULE_TABLES else f"{path}.{name}".lstrip("."))

    def _is_own(self, module: str | None) -> bool:
        """Whether it is the user's, or has the code that is asked about. Other libraries lead everywhere."""
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        if (name := f"{module}.").startswith((*_MACHINERY, "torch.")):
            return False
        standard = name.partition(".")[0] in sys.stdlib_module_names
        return not standard and (module in self._own or not file.startswith(LIBRARIES))

    def _class(self, kind: type) -> None:
        if self._is_own(kind.__module__):
            self.variables.append(_class_attributes(kind))
            for name, item in (*vars(kind).items(), *(("", base) for base in kind.__bases__)):
                self._add(item, f"{kind.__name__}.{name}")

    def _function(self, function: FunctionType, path: str) -> None:
        code, own = function.__code__, self._is_own(function.__globals__.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self.variables.append(variable := _cell(cell))
            self._add(next(iter(variable.read()), None), name if own else path)
        self._add(vars(function).get("__wrapped__"), path)
        if own:
            self._names |= (names := set(names_in(code))) | set(code.co_freevars)
            self._globals(function.__globals__, names, "")
            self._attributes(function, path)
            self._add((function.__defaults__, function.__kwdefaults__), f"{code.co_name}.defaults")

    def _globals(self, table: dict[str, Any], names: set[str], path: str) -> None:
        for name in sorted(names & table.keys()):
            if (key := (id(table), name)) not in self._seen:
                self._seen[key] = table
                self.variables.append(_single(partial(table.get, name), partial(table.__setitem__, name)))
                self._add(table[name], f"{path}.{name}".lstrip("."))


def variable_of(value: Any) -> Variable | None:
    """For a container, a random generator, or memory that is no tensor's."""
    kind = type(value)
    if issubclass(kind, dict):
        return _table(value)
    if issubclass(kind, list | deque | set):
        return _collection(value)
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return Variable(value.get_state, value.set_state)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return Variable(lambda: bits.state, partial(setattr, bits, "state"))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Variable(lambda: [value.getstate()], lambda saved: value.setstate(saved[0]))
    if issubclass(kind, bytearray | array.array | ctypes.Array | ctypes._SimpleCData):
        return Variable(lambda: bytes(value), lambda saved: _put_bytes(value, saved))
    if kind is np.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_BUFFER:
        return Variable(value.copy, partial(np.copyto, value))
    return None


def _put_bytes(value: Any, saved: bytes) -> None:
    if len(saved) == memoryview(value).nbytes > 0:
        ctypes.memmove((ctypes.c_char * len(saved)).from_buffer(value), saved, len(saved))


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))


def _single(get: Callable[[], Any], put: Callable[[Any], None]) -> Variable:
    return Variable(lambda: (get(),), lambda saved: None if saved[0] is get() else put(saved[0]))


def _cell(cell: CellType) -> Variable:
    """One that is not bound yet reads as nothing."""

    def write(saved: tuple[Any, ...]) -> None:
        if saved:
            (cell.cell_contents,) = saved
        else:
            del cell.cell_contents

    return Variable(lambda: () if cell == CellType() else (cell.cell_contents,), write)


def _table(table: dict[Any, Any]) -> Variable:
    base: Any = next(kind for kind in objects.CONTAINERS if isinstance(table, kind))

    def read() -> tuple[Any, ...]:
        return tuple(item for pair in objects.items(table) for item in pair) if dict.__len__(table) else ()

    def write(saved: tuple[Any, ...]) -> None:
        if not _same(now := read(), saved):
            if not _same(now[::2], saved[::2]):
                base.clear(table)
            for key, item in zip(saved[::2], saved[1::2]):
                base.__setitem__(table, key, item)

    return Variable(read, write)


def _collection(items: Any) -> Variable:
    def write(saved: tuple[Any, ...]) -> None:
        if not _same(items, saved):
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(saved)

    return Variable(lambda: tuple(items), write)


def _class_attributes(kind: type) -> Variable:
    def write(saved: tuple[tuple[str, Any], ...]) -> None:
        for name in vars(kind).keys() - dict(saved).keys():
            delattr(kind, name)
        for name, item in saved:
            if name not in vars(kind) or vars(kind)[name] is not item:
                setattr(kind, name, item)

    return Variable(lambda: tuple(vars(kind).items()), write)


def _tensor_at(number: int) -> torch.Tensor | None:
    """The tensor whose memory has this address, for a kernel that keeps only a pointer."""
    # A search is slow, and a round number is a size or a limit. But a GPU's high addresses are round too.
    is_round = number < 1 << 40 and not (number % 1_000_000 and number % (1 << 22))
    if not 1 << 22 < number < 1 << 48 or number % 2 or is_round:
        return None
    found = _search(number)
    if found and found() is None:
        _search.cache_clear()
        found = _search(number)
    return found() if found else None


def forget_addresses() -> None:
    """An address that was no tensor's may be one's by now."""
    _search.cache_clear()


@lru_cache(4096)
def _search(number: int) -> "weakref.ref[torch.Tensor] | None":
    plain = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and address(x))
    holding = [x for x in plain if 0 <= number - address(x) < x.untyped_storage().nbytes()]
    return weakref.ref(max(holding, key=torch.numel)) if holding else None
