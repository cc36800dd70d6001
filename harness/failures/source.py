"""The source of one kernel, cut out of its module with just what it uses, for a standalone script."""

import ast
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.backends.protocol import Backend


class NotSeparable(Exception):
    """The code cannot be had without importing its module."""


def kernel_source(backend: Backend, op: str, namespaces: Mapping[str, ModuleType]) -> tuple[list[str], str]:
    """Top-level statements, and an expression that then gives the backend's function for `op`.

    `namespaces` are the framework's modules that the script has anyway, by name.
    """
    fn = backend.ops[op]
    for prefix, namespace in namespaces.items():
        for name in (op, getattr(fn, "__name__", op)):
            if vars(namespace).get(name) is fn:
                return [], f"{prefix}.{name}"
    try:
        module, expression = _origin(backend, op)
        return definitions(module, expression), ast.unparse(expression)
    except NotSeparable:
        return backend_source(backend, op)


def backend_source(backend: Backend, op: str) -> tuple[list[str], str]:
    """The same by creating the backend, as `backend`, which needs the harness."""
    kind = type(backend)
    file = Path(inspect.getfile(kind)).resolve()
    created = f"backend = runpy.run_path({str(file)!r})[{kind.__name__!r}]()"
    # The harness's own folder has a torch.py.
    path = [] if kind.__module__.startswith("harness.") else _search_path(_root_folder(file))
    return ["import runpy", *path, created], f"backend.ops[{op!r}]"


def definition_of(value: Any) -> list[str]:
    """The statements that define a top-level class or function."""
    return list(_statements(sys.modules[value.__module__], {value.__name__}))


def definitions(module: ModuleType, expression: ast.expr) -> list[str]:
    """The statements that an expression in the module needs."""
    return list(dict.fromkeys(_statements(module, _used(expression))))


def whole_module(module: ModuleType) -> list[str]:
    """All that importing the module does, but for the statements that need the harness."""
    body = _parse(module).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    of_harness = [node for node in imports if re.match(r"(from|import) harness\b", ast.unparse(node))]
    left_out: list[ast.stmt] = [*of_harness, *(node for node in body if _is_idle(node))]
    names = set().union(*map(_bound, of_harness))
    while fresh := [node for node in body if node not in left_out and _used(node) & names]:
        left_out, names = left_out + fresh, names.union(*map(_bound, fresh))
    kept = {index for index, node in enumerate(body) if node not in left_out}
    return list(_statements(module, set().union(*(_bound(body[at]) | _used(body[at]) for at in kept)), kept))


def _is_idle(node: ast.stmt) -> bool:
    """A docstring, or what runs only when the file is a script."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return True
    return False


def names_defined(statements: Iterable[str]) -> set[str]:
    return set().union(*(_bound(ast.parse(statement)) for statement in statements))


def class_attribute(backend: Backend, name: str, key: str | None = None) -> tuple[ModuleType, ast.expr]:
    """The expression for an attribute, or for its entry `key`, in the body of the class that sets it."""
    owner = next(kind for kind in type(backend).__mro__ if name in vars(kind))
    given, actual = vars(owner)[name], getattr(backend, name)
    if (given.get(key) is actual[key] if key else given is actual) and owner.__module__ in sys.modules:
        module = sys.modules[owner.__module__]
        for node in _parse(module).body:
            if isinstance(node, ast.ClassDef) and node.name == owner.__qualname__:
                value = _assigned(node.body, name)
                value = _entry(value, key, module) if key else value
                if not _used(value) & vars(owner).keys():
                    return module, value
    raise NotSeparable


def _origin(backend: Backend, op: str) -> tuple[ModuleType, ast.expr]:
    """The module that lists the kernel, and the expression that stands for it there."""
    fn = backend.ops[op]
    for name, module in list(sys.modules.items()):
        if re.match(r"harness\.backends\.\w+_ops\.", name) and getattr(module, "OPS", {}).get(op) is fn:
            return module, _entry(_assigned(_parse(module).body, "OPS"), op, module)
    with suppress(NotSeparable):
        return class_attribute(backend, "ops", op)
    home = sys.modules.get(getattr(fn, "__module__", ""))
    if home and vars(home).get(name := getattr(fn, "__name__", "")) is fn:
        return home, ast.Name(name)
    raise NotSeparable


def _assigned(body: list[ast.stmt], name: str) -> ast.expr:
    """What is assigned to the name, or the name itself if more than one statement makes its value."""
    writers = [node for node in body if name in _bound(node) | _changed(node)]
    if len(writers) == 1 and isinstance(writers[0], ast.Assign | ast.AnnAssign) and writers[0].value:
        return writers[0].value
    return ast.Name(name)


def _entry(table: ast.expr, op: str, module: ModuleType) -> ast.expr:
    """The expression for `table[op]`: its own entry, or else the part of the table that holds it."""
    for part in _operands(table):
        pairs = zip(part.keys, part.values) if isinstance(part, ast.Dict) else [(None, part)]
        for key, entry in reversed(list(pairs)):
            if isinstance(key, ast.Constant) and key.value == op:
                return entry
            if key is None and _holds(entry, op, module):
                return _element(entry, op)
    return ast.Subscript(table, ast.Constant(op))


def _holds(table: ast.expr, op: str, module: ModuleType) -> bool:
    try:
        return op in eval(ast.unparse(table), vars(module))
    except Exception:
        return False


def _element(table: ast.expr, op: str) -> ast.expr:
    """Of `{name: f(name) for name in ...}`, it is `f(op)`."""
    match table:
        case ast.DictComp(key=ast.Name(id=key), generators=[ast.comprehension(target=ast.Name(id=name))]):
            if key == name:
                return _Substituting(name, op).visit(table.value)  # type: ignore[no-any-return]
    return ast.Subscript(table, ast.Constant(op))


class _Substituting(ast.NodeTransformer):
    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = name, text

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(self._text) if node.id == self._name else node


def _operands(value: ast.expr) -> list[ast.expr]:
    """The operands of `a | b | c`, last first."""
    return _operands(value.right) + _operands(value.left) if isinstance(value, ast.BinOp) else [value]


def _statements(module: ModuleType, names: set[str], positions: Iterable[int] = ()) -> Iterator[str]:
    """The statements at `positions`, those that define or set up `names`, and whatever these use in turn."""
    body = _parse(module).body
    needed, kept = set(names), set(positions)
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
            yield from _imports(node, needed, module, _root_folder(file))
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


def _root_folder(file: Path) -> Path:
    """The folder from which a file, or the package that holds it, is imported."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def _search_path(folder: Path) -> list[str]:
    return ["import sys", f"sys.path.insert(0, {str(folder)!r})"]


def _parse(module: ModuleType) -> ast.Module:
    try:
        return ast.parse(Path(inspect.getfile(module)).read_bytes())
    except (OSError, TypeError, ValueError, SyntaxError):
        # It is built in, or compiled.
        raise NotSeparable from None


def _used(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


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
            return {_root(decorator) for decorator in decorators if "register" in ast.unparse(decorator)}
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
            return ast.unparse(target).startswith(("os.environ", "sys.path", "torch.", "jax.config."))
    return False
