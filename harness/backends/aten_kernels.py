"""What torch's dispatcher knows: ATen's names, who registered each kernel, and which ops a call reaches."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.backends.protocol import Backend, Run
from harness.model.call import Call
from harness.model.dtypes import dtype_of
from harness.model.errors import UsageError, unknown_name
from harness.model.layouts import copy_with_layout

_REGISTRATION = re.compile(r"^(\w+)(?:\[alias\])?: registered at (.+?):\d+ ", re.MULTILINE)


@functools.cache
def all_ops() -> list[str]:
    """Each overload as the dispatcher spells it: `aten::silu`, `aten::add.Tensor`."""
    return sorted(name for name in torch_private.all_op_names() if name.startswith("aten::"))


def overloads(name: Any) -> list[str]:
    """Those that a name stands for: all of an op's, unless it names one. UsageError if there is none."""
    bare = re.sub(r"^(torch\.ops\.)?aten(::|\.)", "", str(name))
    exact, prefix = f"aten::{bare.removesuffix('.default')}", f"aten::{bare}."
    known = all_ops()
    if found := [name for name in known if name == exact or name.startswith(prefix)]:
        return found
    raise unknown_name("ATen op", f"aten::{bare}", known)


def one_overload(name: Any) -> str:
    found = overloads(name)
    if len(found) > 1 and "." in found[0]:
        raise UsageError(f"{name} has several overloads, so name one: {', '.join(found)}")
    return found[0]


def op_named(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def dispatch_key(device: str) -> str:
    return torch_private.dispatch_key_for_device(torch.device(device).type)


def foreign_keys(name: str) -> list[str]:
    """The dispatch keys under which someone other than torch has registered a kernel for the op."""
    return [key for key in _foreign(torch_private.dispatch_dump(name)) if key != "Meta"]


def is_overridden(name: str, device: str) -> bool:
    """Whether a call of the op on `device` lands in a kernel that is not torch's."""
    key = dispatch_key(device)
    on_the_way = {key, f"Autograd{key}", "ADInplaceOrView", "BackendSelect"}
    return not on_the_way.isdisjoint(_foreign(torch_private.dispatch_dump_table(name)))


def _foreign(dump: str) -> Iterator[str]:
    # Torch's C++ files lie under the folder that it was built in, and its Python files in the package.
    schema = torch_private.dispatch_dump("aten::silu").replace("\\", "/")
    built_in = schema.partition("debug: registered at ")[2].partition("build/aten/")[0]
    own = built_in, Path(torch.__file__).parent.as_posix() + "/"
    for key, file in _REGISTRATION.findall(dump.replace("\\", "/")):
        # torch.library.impl and its like register from their own file, on their caller's behalf.
        if not file.startswith(own) or file.endswith("torch/library.py"):
            yield key


@contextmanager
def registered(kernels: Mapping[str, Callable[..., Any]], key: str) -> Iterator[None]:
    with torch_private.scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, key, allow_override=True)
        yield


def dispatched(backend: Backend, fn: Any, call: Call) -> Counter[str]:
    """The calls of each ATen op in one forward and backward, up to any exception.

    The profiler sees what a dispatch mode does not: composite ops, and the calls that kernels make.
    """
    # Or the profiler announces each start and stop on stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    config = torch_private.ProfilerConfig(capture_overload_names=True)
    profile = torch.autograd.profiler.profile(use_kineto=True, experimental_config=config)
    with profile, suppress(Exception):
        run = Run(*backend.forward(fn, call.with_arrays(list(map(copy_with_layout, call.arrays)))))
        if call.wrt and run.pullback:
            run.pullback(
                [np.ones_like(output) if dtype_of(output).inexact else None for output in run.outputs]
            )
    events = profile.kineto_results.events()  # type: ignore[union-attr]
    return Counter(f"{event.name()}.{event.overload_name()}".rstrip(".") for event in events)
