"""The script of a failure in MLX."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from harness.failures.script_functional import FunctionalWriter
from harness.failures.wording import literal
from harness.model.dtypes import Array, dtype_of
from harness.model.layouts import is_plain, storage_of


class MlxWriter(FunctionalWriter):
    framework = "mlx"
    imports = {"import mlx.core as mx": {"mx": mx, "mx.linalg": mx.linalg}, "from mlx import nn": {"nn": nn}}

    def set_up(self) -> list[str]:
        backend: Any = self.task.backend
        kind, _, index = self.device.partition(":")
        device = f"mx.Device(mx.{'cpu' if kind == 'cpu' else 'gpu'}, {int(index or 0)})"
        lines = [f"mx.set_default_device({device})"]
        return [*lines, "mx.disable_compile()"] if backend.is_eager(self.device) else lines

    def tensor(self, array: Array, key: str = "", index: int = 0) -> str:
        dtype = f"mx.{dtype_of(array).name.replace('bool', 'bool_')}"
        if not array.size or is_plain(array):
            return self.dense("mx", dtype, array, key, index)
        storage, strides, offset = storage_of(array)
        return f"mx.as_strided(mx.array({literal(storage)}, {dtype}), {array.shape}, {strides}, {offset})"

    def vjp(self, function: str, primals: Sequence[str], cotangents: Sequence[str]) -> str:
        return f"mx.vjp({function}, [{', '.join(primals)}], [{', '.join(cotangents)}])[1]"

    def jvp(self, function: str, primals: Sequence[str], tangents: Sequence[str]) -> str:
        return f"mx.jvp({function}, [{', '.join(primals)}], [{', '.join(tangents)}])[1]"
