"""The script of a failure in tinygrad."""

from collections.abc import Sequence

import tinygrad

from harness.failures.script_functional import FunctionalWriter
from harness.failures.wording import literal
from harness.model.dtypes import Array


class TinygradWriter(FunctionalWriter):
    framework = "tinygrad"
    imports = {"import tinygrad": {"tinygrad": tinygrad}}

    def set_up(self) -> list[str]:
        return ["tinygrad.helpers.DEV.value = 'CPU'"]

    def tensor(self, array: Array, key: str = "", index: int = 0) -> str:
        dtype = f"dtype={array.dtype.name!r}"
        if not array.size:
            return f"tinygrad.Tensor.empty({array.shape}, {dtype})"
        if not array.ndim:
            # From a number it would be a constant, which takes no gradient.
            return f"tinygrad.Tensor([{literal(array)}], {dtype}).realize().reshape(())"
        stored = self.stored(array, key, index)
        return f"tinygrad.Tensor({f'{stored}.tolist()' if stored else literal(array)}, {dtype}).realize()"

    def vjp(self, function: str, primals: Sequence[str], cotangents: Sequence[str]) -> str:
        inputs = ", ".join(primals)
        pairs = f"zip({function}({inputs}), [{', '.join(cotangents)}])"
        return f"[sum(grads) for grads in zip(*(got.gradient({inputs}, gradient=g) for got, g in {pairs}))]"

    def running(self, names: Sequence[str], statements: Sequence[str], wrong: str) -> list[str]:
        return super().running(names, statements, f"{wrong}.realize().numpy()" if self.kind else wrong)
