"""Before a run: does an array reach the framework in the dtype, and on the device, that was asked for?"""

from collections.abc import Iterable

import numpy as np

from harness.backends.protocol import Backend
from harness.model.dtypes import Array, DType, dtype_named, round_to
from harness.model.errors import UsageError, one_line


def self_check(backend: Backend, device: str, dtypes: Iterable[str]) -> str | None:
    """Raise UsageError for a broken set-up. Return the reason if the backend cannot be asked."""
    for name in dtypes:
        if name not in backend.dtypes:
            continue
        sent = _telling_values(dtype_named(name))
        try:
            with backend.session(device):
                received, reached = backend.echo(sent.copy(), device)
            problem = _difference(sent, np.asarray(received), device, reached)
        except Exception as error:
            if backend.is_unsupported(error):
                continue
            # The default `echo` hands `forward` a Python function, which not every backend can take.
            if type(backend).echo is Backend.echo:
                return f"`forward` cannot run an identity function ({one_line(error)}); define `echo`"
            problem = f"raised {one_line(error)}"
        if problem:
            raise UsageError(
                f"backend {backend.name} fails its self-check: a {name} array sent to {device} {problem}. "
                "That is a fault of the set-up, so no kernel was judged"
            )
    return None


def _telling_values(dtype: DType) -> Array:
    """Values that do not survive a trip through any narrower dtype."""
    if dtype.inexact:
        values = np.array([1 + 2 * dtype.roundoff, -3.0, dtype.largest / 4])
        return round_to(values + 1j * values[::-1] if dtype.complex else values, dtype)
    return np.array([0, 1, 1 if dtype.name == "bool" else np.iinfo(dtype.numpy).max], dtype.numpy)


def _difference(sent: Array, received: Array, device: str, reached: str | None) -> str | None:
    if received.dtype != sent.dtype:
        return f"came back as {received.dtype}"
    if not np.array_equal(received, sent):
        return f"came back changed: {received.tolist()} for {sent.tolist()}"
    if reached:
        (kind, _, index), (reached_kind, _, reached_index) = device.partition(":"), reached.partition(":")
        if kind != reached_kind or (index and reached_index and index != reached_index):
            return f"arrived on {reached}"
    return None
