"""The tensors that a callable holds itself, and swapping in others for the length of a call.

They are a module's parameters and buffers, also where the module is behind a bound method, a partial, a
closure or a global name, and tensors that are captured in the same ways.
"""

import sysconfig
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from operator import getitem, setitem
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from harness.model import objects
from harness.torch_private import gradient_hooks, mark_as_parameter
from harness.variants.histories import is_ordinary

# A closure may lead to anything, such as a whole test session. What lies beyond these limits gets a warning.
_MOST_STEPS, _MOST_OBJECTS, _MOST_ENTRIES = 8, 20_000, 1024
_MEMO = type(cache(int))
LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_NUMBERS_AND_TEXT = (type(None), bool, int, float, str, bytes, type)


class Ref(NamedTuple):
    """A variable, an attribute or an item."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


@dataclass(eq=False)
class CapturedTensor:
    name: str
    # Its name inside the outermost module that has it.
    local: str
    tensor: torch.Tensor
    # "parameter", "buffer" or "constant". Any tensor that requires grad is a parameter.
    role: str
    # Tied weights have several.
    refs: list[Ref] = field(default_factory=list)
    # False for a buffer that no checkpoint keeps: a cache or a workspace.
    persistent: bool = True

    def current(self) -> Any:
        """What is in its place now."""
        return self.refs[0].get()


class Captures:
    def __init__(self, fn: Any) -> None:
        self.modules: list[torch.nn.Module] = []
        # Each one's name inside the outermost module that has it, and its whole name, where these are any.
        self.module_names: list[list[str]] = []
        self.generators: list[torch.Generator] = []
        # Where it may remember things. Each Ref holds a dict: a module's attributes, or any other variables.
        self.attributes: list[Ref] = []
        self.tables: list[Ref] = []
        # Each function that `functools` caches, with the places where it was found.
        self.memos: dict[Any, list[Ref]] = {}
        self._held: dict[int, CapturedTensor] = {}
        self._seen: dict[int, Any] = {}
        self._pending: deque[tuple[Any, str, Ref | None, int]] = deque([(fn, "", None, 0)])
        for _ in range(_MOST_OBJECTS):
            if not self._pending:
                break
            self._visit(*self._pending.popleft())
        self.tensors = list(self._held.values())

    @cached_property
    def constants(self) -> list[CapturedTensor]:
        """The tensors that are neither parameters nor buffers, and for which a copy can stand in."""
        found = [held for held in self.tensors if held.role == "constant"]
        owners = Counter(storage_id(held.tensor) for held in self.tensors if found)
        plain = (held for held in found if is_ordinary(held.tensor) and not vars(held.tensor))
        return [held for held in plain if owners[storage_id(held.tensor)] == 1]

    @cached_property
    def plain_attributes(self) -> list[CapturedTensor]:
        """Those of `constants` that a module holds."""
        attributes = {id(value) for module in self.modules for value in vars(module).values()}
        return [held for held in self.constants if id(held.tensor) in attributes]

    @property
    def functions(self) -> list[FunctionType]:
        return [value for value in self._seen.values() if type(value) is FunctionType]

    def reaches(self, fn: Any) -> bool:
        """Each look at a method, such as `Op.apply`, makes a new object."""
        return id(fn) in self._seen or (
            type(fn) is MethodType and any(type(x) is MethodType and x == fn for x in self._seen.values())
        )

    def _visit(self, value: Any, name: str, ref: Ref | None, steps: int) -> None:
        kind = type(value)
        if kind is _MEMO:
            self.memos.setdefault(value, []).extend(filter(None, [ref]))
        if issubclass(kind, torch.Tensor):
            if ref is not None:
                self._add(value, name, name, "parameter" if value.requires_grad else "constant", ref)
        elif id(value) not in self._seen and steps < _MOST_STEPS:
            self._seen[id(value)] = value
            if issubclass(kind, torch.Generator):
                self.generators.append(value)
            if isinstance(value, type) and issubclass(value, torch.autograd.Function):
                self.generators += _generators_of(value)
            is_module = issubclass(kind, torch.nn.Module)
            parts = list(self._module(value, name) if is_module else _parts(value, name, ref))
            if not (kind is _MEMO or is_module or issubclass(kind, tuple | partial)):
                self.tables += _tables(value, [place for _, _, place in parts if place])
            for child, label, place in parts:
                if type(child) not in _NUMBERS_AND_TEXT:
                    self._pending.append((child, label, place, steps + 1))

    def _add(self, tensor: torch.Tensor, name: str, local: str, role: str, ref: Ref) -> None:
        if id(tensor) not in self._held:
            taken = {captured.name for captured in self._held.values()}
            while not name or name in taken:
                name += "'"
            self._held[id(tensor)] = CapturedTensor(name, local, tensor, role)
        self._held[id(tensor)].refs.append(ref)

    def _module(self, root: torch.nn.Module, name: str) -> Iterator[tuple[Any, str, Ref | None]]:
        # torch.compile puts the module that it was given under this name.
        named = [
            (path.replace("_orig_mod.", "").removesuffix("_orig_mod").rstrip("."), module)
            for path, module in root.named_modules()
            if module is root or id(module) not in self._seen
        ]
        for prefix, module in named:
            self.module_names.append(list(filter(None, [prefix, _joined(name, prefix)])))
            self._seen[id(module)] = module
            self.modules.append(module)
            self.attributes += [_whole(x) for x in (vars(module), module._buffers) if isinstance(x, dict)]
            if isinstance(module, torch.jit.ScriptModule):
                self.attributes.append(_mode_of(module))
        for role in ("parameter", "buffer"):
            for prefix, module in named:
                table = getattr(module, f"_{role}s")
                for key, tensor in table.items():
                    if tensor is not None:
                        local = _joined(prefix, key)
                        self._add(tensor, _joined(name, local), local, role, _item(table, key))
                        self._held[id(tensor)].persistent &= key not in module._non_persistent_buffers_set
        for prefix, module in named:
            for key, value in vars(module).items():
                if key not in _MODULE_INTERNALS:
                    yield value, _joined(name, prefix, key), _item(vars(module), key)


def storage_id(tensor: torch.Tensor) -> int:
    """The same for views of one tensor. One that autograd made is a result, and no view that is kept."""
    has_storage = is_ordinary(tensor) and tensor.numel() and tensor.is_leaf
    return tensor.untyped_storage().data_ptr() if has_storage else -id(tensor)


def registered(fn: Any, captured: list[CapturedTensor]) -> list[CapturedTensor]:
    """Those that are the parameters and buffers of `fn`, if that is a module."""
    own = set(map(id, (*fn.parameters(), *fn.buffers()))) if isinstance(fn, torch.nn.Module) else ()
    return [held for held in captured if id(held.tensor) in own]


def _generators_of(kind: type) -> list[torch.Generator]:
    """Those that an autograd.Function keeps on its class, or that its forward names."""
    forward = getattr(kind, "forward", None)
    named = [value for value, _, _ in _variables(forward, "")] if type(forward) is FunctionType else []
    return [value for value in (*vars(kind).values(), *named) if type(value) is torch.Generator]


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _item(container: Any, key: Any) -> Ref:
    return Ref(partial(getitem, container, key), partial(setitem, container, key))


def _attribute(owner: Any, name: str) -> Ref:
    return Ref(partial(getattr, owner, name), partial(setattr, owner, name))


def _whole(table: dict[Any, Any]) -> Ref:
    return Ref(table.copy, partial(_restore, table))


def _mode_of(module: torch.nn.Module) -> Ref:
    """A scripted module keeps it outside its `__dict__`."""
    return Ref(
        lambda: {"training": module.training}, lambda new: setattr(module, "training", new["training"])
    )


def _tables(value: Any, variables: list[Ref]) -> list[Ref]:
    if type(value) is FunctionType:

        def put(values: dict[int, Any]) -> None:
            for at, new in values.items():
                variables[at].set(new)

        return [Ref(lambda: {at: ref.get() for at, ref in enumerate(variables)}, put)] if variables else []
    if objects.blank(type(value)) is None:
        return []
    found = [value if type(value) in objects.CONTAINERS else None, getattr(value, "__dict__", None)]
    return [_whole(table) for table in found if isinstance(table, dict) and len(table) <= _MOST_ENTRIES]


def _in_tuple(ref: Ref, index: int) -> Ref:
    def put(value: Any) -> None:
        old = ref.get()
        ref.set(objects.like_tuple(old, (*old[:index], value, *old[index + 1 :])))

    return Ref(lambda: ref.get()[index], put)


def _parts(value: Any, name: str, ref: Ref | None) -> Iterator[tuple[Any, str, Ref | None]]:
    kind = type(value)
    if kind is MethodType:
        yield value.__self__, name, None
        yield value.__func__, name, None
    elif kind is FunctionType:
        yield from _variables(value, name)
    elif issubclass(kind, partial):

        def put(args: tuple[Any, ...]) -> None:
            value.__setstate__((value.func, args, value.keywords, vars(value)))

        yield value.func, name, None
        yield value.args, _joined(name, "args"), Ref(lambda: value.args, put)
        yield from ((part, key, _item(value.keywords, key)) for key, part in value.keywords.items())
    elif issubclass(kind, tuple):
        for index, part in enumerate(value[:_MOST_OBJECTS]):
            yield part, f"{name}[{index}]", ref and _in_tuple(ref, index)
    elif objects.blank(kind) is not None:
        for key, part in objects.items(value)[:_MOST_OBJECTS]:
            yield part, f"{name}[{key!r}]", _item(value, key)
        for key, part in objects.attributes(value).items():
            place = Ref(partial(getattr, value, key), partial(objects.set_attribute, value, key))
            yield part, _joined(name, key), place


def _variables(function: FunctionType, name: str) -> Iterator[tuple[Any, str, Ref | None]]:
    code = function.__code__
    yield vars(function).get("__wrapped__"), name, None
    for label, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            yield cell.cell_contents, label, _attribute(cell, "cell_contents")
    defaults = function.__defaults__ or ()
    for index, label in enumerate(code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]):
        yield defaults[index], label, _in_tuple(_attribute(function, "__defaults__"), index)
    for label, value in (function.__kwdefaults__ or {}).items():
        yield value, label, _item(function.__kwdefaults__, label)
    if not code.co_filename.startswith(LIBRARIES):
        for label in dict.fromkeys(names_in(code)):
            if label in function.__globals__:
                yield function.__globals__[label], label, _item(function.__globals__, label)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)


def swap_in(stack: ExitStack, substitutions: Iterable[tuple[CapturedTensor, torch.Tensor]]) -> None:
    """Put other tensors in the place of held ones, until `stack` is closed."""
    for captured, tensor in substitutions:
        hooked = gradient_hooks(tensor)
        if isinstance(captured.tensor, torch.nn.Parameter):
            mark_as_parameter(tensor)
        # A hook on a parameter is part of its gradient.
        for hook in gradient_hooks(captured.tensor) if tensor.requires_grad else ():
            if hook not in hooked:
                tensor.register_hook(hook)
        for ref in captured.refs:
            stack.callback(ref.set, captured.tensor)
            ref.set(tensor)


def _restore(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in table.keys() - before.keys():
        del table[key]
    table.update(before)
