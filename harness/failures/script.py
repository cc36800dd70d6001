"""A saved failure as a short script that needs only its framework, fit for an upstream report."""

import pkgutil
import re
from pathlib import Path

from harness.failures import store
from harness.failures.record import SavedFailure
from harness.failures.script_writer import Writer
from harness.judge.task import Task
from harness.model.errors import UsageError
from harness.model.finding import Sample

# By the module of the backend's base class. Each is imported only for a failure in its own framework.
_WRITERS = {
    "harness.backends.torch": "harness.failures.script_torch:TorchWriter",
    "harness.backends.jax": "harness.failures.script_jax:JaxWriter",
    "harness.backends.mlx": "harness.failures.script_mlx:MlxWriter",
    "harness.backends.tinygrad": "harness.failures.script_tinygrad:TinygradWriter",
}


def script_for(task: Task, saved: SavedFailure, file: Path) -> str:
    record = store.read(file)
    sample = saved.shrunk or saved.sample or Sample("", saved.call)
    writer = _writer_for(task)(task, sample, record["shrunk"] or record)
    body = [f"kernel = {writer.kernel}", *writer.body()]
    if writer.loads:
        part = '["shrunk"]' if saved.shrunk else ""
        body.insert(1, f"saved = torch.load({str(file.resolve())!r}, weights_only=True){part}")
    set_up = writer.set_up()
    code = "\n".join([*set_up, *body])
    offered = {"from math import inf, nan": ("inf", "nan"), **writer.imports, "import torch": ("torch",)}
    imports = [
        statement
        for statement, names in offered.items()
        if any(re.search(rf"(?<![\w.]){name.partition('.')[0]}\b", code) for name in names)
    ]
    headline = f"{saved.op}: {writer.part['headline']} {sample.detail}".rstrip()
    version = record["environment"].get(writer.framework)
    seen = f"{writer.framework} {version}" if version else saved.backend
    header = [headline, f"seen with {seen} on {saved.device}"]
    # A future import is of no use here, and would have to come first.
    top = [line for line in dict.fromkeys([*imports, *writer.definitions]) if "__future__" not in line]
    spaced = (f"\n{line}\n" if "\n" in line else line for line in top)
    comments = (f"# {''.join(filter(str.isprintable, line))}" for line in header)
    return "\n".join([*comments, *spaced, "", code]).replace("\n\n\n", "\n\n")


def _writer_for(task: Task) -> type[Writer]:
    for kind in type(task.backend).__mro__:
        if kind.__module__ in _WRITERS:
            return pkgutil.resolve_name(_WRITERS[kind.__module__])  # type: ignore[no-any-return]
    raise UsageError(
        f"--script writes torch, JAX, MLX or tinygrad code, and {task.backend.name} is none of those"
    )
