"""The stored form of a failure: a dict of tensors and plain data. docs/failures.md lists its keys."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.backends.torch_arrays import to_array, to_tensor
from harness.failures.arguments import decode, encode
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_named, dtype_of
from harness.model.finding import Finding, Sample
from harness.model.layouts import copy_with_layout, is_plain, view_into
from harness.model.settings import CHECKS, Settings
from harness.model.tree import slots_in
from harness.report.results_file import platform_versions

FORMAT = 2
# Format 1 had no objects among the arguments, and one device for all inputs.
FORMATS_READ = (1, 2)
Record = dict[str, Any]
_NAMES = ("id", "op", "case", "dtype", "backend", "device")


@dataclass(frozen=True, eq=False)
class SavedFailure:
    id: str
    op: str
    case: str
    dtype: str
    backend: str
    device: str
    call: Call
    # None for a crash, which has no one check to blame.
    sample: Sample | None
    shrunk: Sample | None
    settings: Settings
    invalid: bool
    derivative: bool
    # Saved by `harness.check`, so only the caller has the function.
    from_check: bool
    # The options of the command that the message gave. They are shown, never acted on.
    replay_options: tuple[str, ...]


def task_record(task: Task, message: str, replay_options: Sequence[str] | None) -> Record:
    """A record of the task's own inputs, with no evidence."""
    versions = {"numpy": np.__version__, "torch": torch.__version__, **task.backend.versions()}
    return {
        "format": FORMAT,
        "id": task.id,
        "op": task.call.op,
        "case": task.case,
        "dtype": task.dtype,
        "backend": task.backend.name,
        "device": str(task.call.device),
        "message": message,
        "from_check": replay_options is None,
        "replay_options": [str(word) for word in replay_options or ()],
        "invalid": task.invalid,
        "derivative": task.derivative,
        "settings": {key: getattr(task.settings, key) for key in ("checks", "named", "seed", "precision")}
        | {"skip": sorted(task.settings.skip), "slack": float(task.settings.slack)},
        "environment": platform_versions() | {name: str(version) for name, version in versions.items()},
        "shrunk": None,
    }


def crash_record(call: Call) -> Record:
    return finding_record(Finding(Sample("", call), "crashed")) | {"check": None}


def finding_record(finding: Finding) -> Record:
    sample, call = finding.sample, finding.sample.call
    return {
        "check": sample.check,
        "variant": sample.variant,
        "detail": sample.detail,
        "headline": finding.headline,
        "inputs": _tensors(call.arrays),
        "names": list(call.names),
        "wrt": [int(position) for position in call.wrt],
        "pinned": [int(position) for position in call.pinned],
        "mutates": [int(position) for position in call.mutates],
        "elsewhere": [(int(position), str(device)) for position, device in call.elsewhere],
        "arguments": {
            "args": encode(tuple(call.args)),
            "kwargs": {key: encode(value) for key, value in call.kwargs.items()},
        },
        "cotangents": None if sample.cotangents is None else _tensors(sample.cotangents),
        "subjects": [mismatch.subject for mismatch in finding.mismatches],
        "compared": [(mismatch.kind, int(mismatch.position)) for mismatch in finding.mismatches],
        "expected": _tensors([mismatch.expected for mismatch in finding.mismatches]),
        "actual": _tensors([mismatch.actual for mismatch in finding.mismatches]),
        "bound": _tensors([mismatch.bound for mismatch in finding.mismatches]),
    }


def digest(record: Record) -> str:
    """The same for the same inputs, check and wrong tensors, on any host and on any day."""
    keys = (*_NAMES, "check", "variant", "detail", "subjects", "wrt", "arguments")
    state = hashlib.sha256(repr([record[key] for key in keys]).encode(errors="replace"))
    for tensor in [*record["inputs"], *(record["cotangents"] or ())]:
        if tensor is not None:
            layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
            state.update(repr(layout).encode())
            state.update(to_array(tensor).tobytes())
    return state.hexdigest()[:10]


def saved_failure(record: Record) -> SavedFailure:
    """Raises one of Python's own errors for a record that is malformed."""
    for key in _NAMES:
        if not isinstance(record[key], str):
            raise TypeError(f"{key} is not a string")
    call = _call(record, record)
    settings = record["settings"]
    return SavedFailure(
        **{key: record[key] for key in _NAMES} | {"dtype": dtype_named(record["dtype"]).name},
        call=call,
        sample=None if record["check"] is None else _sample(record, call),
        shrunk=record["shrunk"] and _sample(record["shrunk"], _call(record["shrunk"], record)),
        settings=Settings(
            **settings | {"skip": frozenset(settings["skip"]), "checks": tuple(settings["checks"])}
        ),
        invalid=bool(record["invalid"]),
        derivative=bool(record["derivative"]),
        from_check=bool(record["from_check"]),
        replay_options=tuple(map(str, record["replay_options"])),
    )


def _call(part: Record, record: Record) -> Call:
    arrays = [_array(tensor) for tensor in part["inputs"]]
    call = Call(
        record["op"],
        decode(part["arguments"]["args"]),
        {key: decode(value) for key, value in part["arguments"]["kwargs"].items()},
        arrays,
        tuple(part["names"]),
        tuple(part["wrt"]),
        record["device"],
        tuple(part["pinned"]),
        tuple(part["mutates"]),
        tuple((int(position), str(device)) for position, device in part.get("elsewhere", ())),
    )
    used = {*call.wrt, *slots_in((call.args, call.kwargs))}
    if len(call.names) != len(arrays) or not used <= set(range(len(arrays))):
        raise ValueError("its inputs do not match their names")
    return call


def _sample(part: Record, call: Call) -> Sample:
    if part["check"] not in CHECKS:
        raise ValueError(f"there is no check {part['check']!r}")
    cotangents = part["cotangents"]
    if cotangents is not None:
        cotangents = [None if tensor is None else _array(tensor) for tensor in cotangents]
    return Sample(part["check"], call, cotangents, part["variant"], part["detail"])


def _tensors(arrays: Sequence[Array | None]) -> list[torch.Tensor | None]:
    return [None if array is None else to_tensor(copy_with_layout(np.asarray(array))) for array in arrays]


def _array(tensor: torch.Tensor) -> Array:
    """The tensor over its whole storage, so that what lay in the gaps between its elements is there again."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = to_array(tensor.as_strided([length], [1], 0)).copy()
    dtype_of(storage)
    if not tensor.numel():
        return np.empty(tensor.shape, storage.dtype)
    view = view_into(storage, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    return view.copy() if is_plain(view) else view
