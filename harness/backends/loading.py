"""Finding a backend by built-in name, file, module or entry point, and importing a user's files."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.backends.protocol import Backend
from harness.model.case import CaseSet
from harness.model.errors import UsageError, one_line, unknown_name
from harness.model.op import Op
from harness.model.settings import LEVELS, Settings

ENTRY_POINT_GROUP = "gradient_harness.backends"
BUILT_IN = {
    "torch": "harness.backends.torch:StockTorch",
    "torch-compile": "harness.backends.torch_compile:CompiledTorch",
    "jax": "harness.backends.jax:JaxBackend",
    "paddle": "harness.backends.paddle:PaddleBackend",
    "paddle-static": "harness.backends.paddle:StaticPaddleBackend",
    "mlx": "harness.backends.mlx:MlxBackend",
    "tinygrad": "harness.backends.tinygrad:TinygradBackend",
}
# Each extra is named after the module that it provides; this is the distribution to install.
_EXTRAS = {"jax": "jax", "paddle": "paddlepaddle", "mlx": '"mlx[cpu]"', "tinygrad": "tinygrad"}
_FRAMEWORKS = {"torch", "jax", "paddle", "mlx", "triton", "numpy", "scipy", "cupy", "tensorflow", "tinygrad"}
# A call of `cases`, or a name such as `softmax_cases` in a file that imports the harness.
_DEFINES_CASES = re.compile(
    rb"=\s*(\w+\.)?cases\(|\b(from|import) harness\b(?s:.*)(\n\w+_cases\s*=|\bimport [\w ,]*_cases\b)"
)


def load_backend(spec: str) -> Backend:
    """The backend for a built-in name, `file.py:Class`, `module:Class` or an entry point."""
    source, _, class_name = _locate(spec).rpartition(":")
    if source.endswith(".py"):
        module = import_file(Path(source))
    else:
        with blaming(f"backend {spec} does not import"):
            if ":" in spec:
                _make_importable(Path.cwd())
            module = importlib.import_module(source)
    if not hasattr(module, class_name):
        raise UsageError(f"{source}: {unknown_name('backend class', class_name, backend_classes(module))}")
    return create_backend(getattr(module, class_name), spec)


def _locate(spec: str) -> str:
    if spec in BUILT_IN:
        extra = spec.partition("-")[0]
        if extra in _EXTRAS and importlib.util.find_spec(extra) is None:
            raise UsageError(f"backend {spec} needs {extra}, which is not installed: {_installing(extra)}")
        return BUILT_IN[spec]
    if ":" in spec:
        return spec
    if spec.endswith(".py"):
        names = ", ".join(backend_classes(import_file(Path(spec)))) or "none"
        raise UsageError(f"name the class too, as in {spec}:Class (the file's backends: {names})")
    installed = {
        entry.name: entry.value for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    }
    if spec not in installed:
        raise unknown_name("backend", spec, [*BUILT_IN, *installed])
    return installed[spec]


def _installing(extra: str) -> str:
    return f'run `pip install {_EXTRAS[extra]}`, or `pip install ".[{extra}]"` in a clone of gradient-harness'


def backend_classes(module: ModuleType) -> dict[str, type[Backend]]:
    """The Backend subclasses that a module defines or imports, but for the bases that list no op."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Backend)
        if value.ops or value.__init__ is not Backend.__init__
    }


def create_backend(kind: Any, spec: str) -> Backend:
    """An instance of `kind`, with its declarations checked."""
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise UsageError(f"{spec} is not a subclass of harness.Backend")
    with blaming(f"backend {spec} cannot be created"):
        backend = kind()
        if not isinstance(backend.ops, Mapping) or not all(isinstance(name, str) for name in backend.ops):
            raise UsageError('`ops` must map names to implementations, as in {"softmax": my_softmax}')
        if backend.level not in LEVELS:
            raise unknown_name("level", backend.level, LEVELS)
        for declared in (backend.precision, backend.slack):
            if not isinstance(declared, Mapping):
                raise UsageError(f"`precision` and `slack` map op names to values; {declared!r} does not")
        for name in (*backend.precision, *backend.slack):
            Settings(precision=backend.precision.get(name), slack=backend.slack.get(name, 1.0))
    return backend


def implementation(backend: Backend, op_name: str) -> Any:
    """The backend's entry for an op, or None.

    For a user's own op, `torch` takes PyTorch's function of that name, and lists it from then on.
    """
    if (
        op_name not in backend.ops
        and f"{type(backend).__module__}:{type(backend).__name__}" == BUILT_IN["torch"]
    ):
        from harness.backends.torch_ops import native

        if function := native(op_name):
            backend.ops = {**backend.ops, op_name: function}
    return backend.ops.get(op_name)


def load_ops(path: Path) -> dict[str, Op]:
    """The ops that a case file defines or has cases for. A folder stands for its case files."""
    return {name: op for file in case_files_in(path) for name, op in ops_in(import_file(file)).items()}


def ops_in(module: ModuleType) -> dict[str, Op]:
    values = [value.op if isinstance(value, CaseSet) else value for value in vars(module).values()]
    return {value.name: value for value in values if isinstance(value, Op)}


def case_files_in(path: Path) -> list[Path]:
    """A file, or a folder's case files. Those are told by their text: to import a script is to run it."""
    if not path.is_dir():
        return [path]
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if _may_hold_cases(Path(folder, name))]
        files += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith(".")]
    with blaming(f"cannot read {path}"):
        return sorted(file for file in files if file.is_file() and _DEFINES_CASES.search(file.read_bytes()))


def _may_hold_cases(folder: Path) -> bool:
    generated = folder.name.startswith(".") or folder.name in (
        "build",
        "dist",
        "node_modules",
        "site-packages",
    )
    return not (generated or (folder / "pyvenv.cfg").exists())


def import_file(path: Path) -> ModuleType:
    """Import a user's file once, with its neighbours, or the package that holds it, importable."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    file = path.resolve()
    root, name = file.parent, file.stem
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, name = root.parent, f"{root.name}.{name}"
    with blaming(f"{path} does not import"):
        _make_importable(root)
        if _origin(name) == file:
            return importlib.import_module(name)
        # The plain name belongs to another module, as for a file called torch.py.
        name = f"{file.stem.replace('.', '_')}_{zlib.crc32(bytes(file)):08x}"
        return sys.modules.get(name) or _execute(file, name)


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _execute(file: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise UsageError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _make_importable(folder: Path) -> None:
    """First on the path, as for a script, so that a package in it is tested and not an installed copy."""
    if str(folder) not in sys.path[:1]:
        # A backend's file may be named after its framework, which it must not hide.
        for name in (_FRAMEWORKS | sys.stdlib_module_names) & {file.stem for file in folder.glob("*.py")}:
            with suppress(ImportError):
                importlib.import_module(name)
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an exception in a user's code into one line that says where it arose."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what}: {describe(error)}") from None


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's code that it passed through."""
    ours = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    advice = f": {_installing(missing)}" if missing and missing in _EXTRAS else ""
    return f"{error if isinstance(error, UsageError) else one_line(error)}{where}{advice}"
