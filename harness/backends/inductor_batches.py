"""Many of Inductor's C++ kernels in one run of the compiler, which spends most of its time on headers.

Each kernel keeps its source and its flags. Inductor's cache keeps the library, and a file for each kernel
says which batch it is in, so a later run finds it however its items are ordered.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from harness import torch_private


class Kernel(NamedTuple):
    argtypes: tuple[str, ...]
    source: str

    @property
    def batch_file(self) -> Path:
        name = hashlib.sha256(self.source.encode()).hexdigest()
        return Path(torch_private.inductor_cache_dir(), "batches", name)


@contextmanager
def batched_kernels() -> Iterator[None]:
    """The kernels that Inductor writes meanwhile are built together, when the first of them is called."""
    kernels: dict[Kernel, None] = {}
    build_now = torch_private.AsyncCompile.cpp_pybinding

    def defer(compiler: Any, argtypes: list[str], source: str) -> Any:
        if not all(kind.endswith("*") or kind.endswith("int64_t") for kind in argtypes):
            return build_now(compiler, argtypes, source)
        kernel = Kernel(tuple(argtypes), source)
        kernels[kernel] = None
        built = cache(lambda: _build(kernel, list(kernels)))
        return lambda *args: built()(*args)

    with (
        mock.patch.object(torch_private.AsyncCompile, "cpp_pybinding", defer),
        # Or a backward's kernels would be written only when it runs.
        torch_private.functorch_config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def _build(kernel: Kernel, others: list[Kernel]) -> Callable[..., None]:
    if not kernel.batch_file.exists():
        _record([other for other in others if not other.batch_file.exists()])
    batch = tuple(
        Kernel(tuple(kinds), source) for kinds, source in json.loads(kernel.batch_file.read_bytes())
    )
    if (library := _library(batch)) is None:
        # Only the kernel that does not compile is to fail, and with its own error.
        return torch_private.load_pybinding(*kernel)  # type: ignore[no-any-return]
    index, padding = batch.index(kernel), [0] * (_arity(batch) - len(kernel.argtypes))
    return lambda *args: library(index, *(x if isinstance(x, int) else x.data_ptr() for x in args), *padding)


def _record(batch: list[Kernel]) -> None:
    if not batch:
        return
    folder = batch[0].batch_file.parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder) as file:
        json.dump(batch, file)
        file.flush()
        for kernel in batch:
            # Another worker may have been first.
            with suppress(FileExistsError):
                os.link(file.name, kernel.batch_file)


def _arity(batch: tuple[Kernel, ...]) -> int:
    return max(len(kernel.argtypes) for kernel in batch)


@cache
def _library(batch: tuple[Kernel, ...]) -> Callable[..., None] | None:
    """A function of a kernel's index and its arguments as integers. None if the batch does not compile."""
    lines, cases = ["#include <torch/csrc/inductor/cpp_prefix.h>"], []
    for index, kernel in enumerate(batch):
        lines += [
            f"#define kernel kernel_{index}",
            f"namespace k{index} {{",
            kernel.source,
            "}",
            "#undef kernel",
        ]
        arguments = ", ".join(f"({kind})a{at}" for at, kind in enumerate(kernel.argtypes))
        cases.append(f"case {index}: return k{index}::kernel_{index}({arguments});")
    parameters = "".join(f", int64_t a{at}" for at in range(_arity(batch)))
    lines += [f'extern "C" void kernel(int64_t index{parameters}) {{ switch (index) {{', *cases, "}}"]
    with suppress(torch_private.CppCompileError):
        return torch_private.load_pybinding(["int64_t"] * (1 + _arity(batch)), "\n".join(lines))  # type: ignore[no-any-return]
    return None
