"""The source of one torch kernel, cut out of its module with just what it uses, for a standalone script."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.backends import torch_ops
from harness.backends.protocol import Backend


class NotSeparable(Exception):
    """The code cannot be had without importing its module."""


def kernel_source(backend: Backend, op: str) -> tuple[list[str], str]:
    """Top-level statements, and an expression that then gives the backend's function for `op`."""
    fn = backend.ops[op]
    for namespace in torch_ops.NAMESPACES:
        for name in (op, getattr(fn, "__name__", op)):
            if vars(namespace).get(name) is fn:
                return [], f"{namespace.__name__}.{name}"
    try:
        module, expression = _origin(backend, op)
        return list(dict.fromkeys(_statements(module, _used(expression)))), ast.unparse(expression)
    except (NotSeparable, OSError, TypeError):
        kind = type(backend)
        file = Path(inspect.getfile(kind)).resolve()
        statements = ["import runpy", *_search_path(file.parent)]
        return statements, f"runpy.run_path({str(file)!r})[{kind.__name__!r}]().ops[{op!r}]"


def definition_of(value: Any) -> list[str]:
    """The statements that define a top-level class or function."""
    return list(_statements(sys.modules[value.__module__], {value.__name__}))


def _origin(backend: Backend, op: str) -> tuple[ModuleType, ast.expr]:
    """The module that lists the kernel, and the expression that stands for it there."""
    fn = backend.ops[op]
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{torch_ops.__name__}.") and getattr(module, "OPS", {}).get(op) is fn:
            return module, _entry(_parse(module).body, "OPS", op)
    owner = next(kind for kind in type(backend).__mro__ if "ops" in vars(kind))
    if vars(owner)["ops"] is backend.ops and owner.__module__ in sys.modules:
        module = sys.modules[owner.__module__]
        for node in _parse(module).body:
            if isinstance(node, ast.ClassDef) and node.name == owner.__qualname__:
                entry = _entry(node.body, "ops", op)
                if not _used(entry) & vars(owner).keys():
                    return module, entry
    home = sys.modules.get(getattr(fn, "__module__", ""))
    if home and vars(home).get(name := getattr(fn, "__name__", "")) is fn:
        return home, ast.Name(name)
    raise NotSeparable


def _entry(body: list[ast.stmt], table: str, op: str) -> ast.expr:
    """The expression for `table[op]`: its own entry, if the table is written out."""
    writers = [node for node in body if table in _bound(node) | _changed(node)]
    if len(writers) != 1 or not isinstance(writers[0], ast.Assign | ast.AnnAssign) or not writers[0].value:
        return ast.Subscript(ast.Name(table), ast.Constant(op))
    value = writers[0].value
    for part in _operands(value):
        for key, entry in reversed(list(zip(part.keys, part.values))) if isinstance(part, ast.Dict) else ():
            if isinstance(key, ast.Constant) and key.value == op:
                return entry
    return ast.Subscript(value, ast.Constant(op))


def _operands(value: ast.expr) -> list[ast.expr]:
    """The operands of `a | b | c`, last first."""
    return _operands(value.right) + _operands(value.left) if isinstance(value, ast.BinOp) else [value]


def _statements(module: ModuleType, names: set[str]) -> Iterator[str]:
    """Those statements of the module that define or set up `names`, and whatever these use in turn."""
    body = _parse(module).body
    needed, kept = set(names), set[int]()
    while fresh := [
        index
        for index, node in enumerate(body)
        if index not in kept and (needed & (_bound(node) | _changed(node)) or _is_set_up(node))
    ]:
        kept.update(fresh)
        needed = needed.union(*(_used(body[index]) for index in fresh))
    file = Path(inspect.getfile(module)).resolve()
    if "__path__" in needed:
        raise NotSeparable
    if "__file__" in needed:
        yield f"__file__ = {str(file)!r}"
    for node in (body[index] for index in sorted(kept)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imports(node, needed, module, file.parent)
        else:
            yield ast.unparse(node)


def _imports(
    node: ast.Import | ast.ImportFrom, needed: set[str], module: ModuleType, folder: Path
) -> Iterator[str]:
    for alias in node.names:
        if _alias_name(alias) not in needed and not _is_set_up(node):
            continue
        if isinstance(node, ast.Import):
            origin, statement = alias.name, ast.unparse(ast.Import([alias]))
        else:
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
            statement = ast.unparse(ast.ImportFrom(origin, [alias], 0))
        package = origin.partition(".")[0]
        if package == "harness":
            yield from _inlined(origin, alias, vars(module).get(_alias_name(alias)))
            continue
        if (folder / f"{package}.py").exists() or (folder / package).is_dir():
            yield from _search_path(folder)
        yield statement


def _inlined(origin: str, alias: ast.alias, value: Any) -> Iterator[str]:
    """Our own code is copied, so that the script runs where the harness is not installed."""
    if value is None or isinstance(value, ModuleType):
        raise NotSeparable
    if inspect.isfunction(value) or inspect.isclass(value):
        origin = value.__module__ if value.__name__ == alias.name else origin
    yield from _statements(sys.modules[origin], {alias.name})
    if alias.asname:
        yield f"{alias.asname} = {alias.name}"


def _search_path(folder: Path) -> list[str]:
    return ["import sys", f"sys.path.insert(0, {str(folder)!r})"]


def _parse(module: ModuleType) -> ast.Module:
    return ast.parse(Path(inspect.getfile(module)).read_bytes())


def _used(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _alias_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound(node: ast.AST) -> set[str]:
    """The names that a statement binds in its own scope."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.alias():
            return {_alias_name(node)}
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))) | ast.comprehension():
            return set()
    return set().union(*map(_bound, ast.iter_child_nodes(node)))


def _changed(node: ast.stmt) -> set[str]:
    """The names whose values a statement may set up: `lib.f.restype = ...`, `op.register_autograd(...)`."""
    match node:
        case ast.Expr(value=ast.Call(func=target)) | ast.Assign(targets=[target]):
            return {_root(target)} - {"torch"}
        case ast.FunctionDef(decorator_list=decorators):
            return {_root(each) for each in decorators if "register" in ast.unparse(each)}
    return set()


def _root(node: ast.expr) -> str:
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Call(func=inner):
            return _root(inner)
    return node.id if isinstance(node, ast.Name) else ""


def _is_set_up(node: ast.stmt) -> bool:
    """Whether any kernel of the module may depend on the statement, though none names it."""
    match node:
        case ast.ImportFrom(module="__future__") | ast.ImportFrom(names=[ast.alias(name="*")]):
            return True
        case ast.Expr(value=ast.Call(func=target)) | ast.Assign(targets=[target]):
            return ast.unparse(target).startswith(("os.environ", "sys.path", "torch."))
    return False
