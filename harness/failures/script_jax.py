"""The script of a failure in JAX. As in the backend, it is jitted, with the tensors as arguments."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from harness.failures.script_functional import FunctionalWriter, definition
from harness.model.dtypes import Array, dtype_of


class JaxWriter(FunctionalWriter):
    framework = "jax"
    imports = {
        "import jax": {"jax.nn": jax.nn, "jax.lax": jax.lax},
        "import jax.numpy as jnp": {"jnp": jnp, "jnp.linalg": jnp.linalg},
        "import numpy as np": {"np": np},
    }

    def set_up(self) -> list[str]:
        platform, _, index = self.device.partition(":")
        return [
            "jax.config.update('jax_enable_x64', True)",
            "jax.config.update('jax_default_matmul_precision', 'highest')",
            f"jax.config.update('jax_default_device', jax.devices({platform!r})[{int(index or 0)}])",
        ]

    def tensor(self, array: Array, key: str = "", index: int = 0) -> str:
        library = "np" if key == "inputs" and self._is_concrete(index) else "jnp"
        return self.dense(library, f"jnp.{dtype_of(array).name}", array, key, index)

    def _is_concrete(self, index: int) -> bool:
        return self.call.names[index].partition("[")[0] in getattr(self.task.fn, "concrete", ())

    def vjp(self, function: str, primals: Sequence[str], cotangents: Sequence[str]) -> str:
        arrays = [*self.call.arrays, *(g for g in self.sample.cotangents or () if g is not None)]
        transpose = f"jax.vjp({', '.join([function, *primals])})[1]"
        if not any(dtype_of(array).complex for array in arrays):
            return f"list({transpose}([{', '.join(cotangents)}]))"
        # The expected values follow PyTorch's convention, which is the conjugate of JAX's.
        return f"[each.conj() for each in {transpose}([{', '.join(f'{g}.conj()' for g in cotangents)}])]"

    def jvp(self, function: str, primals: Sequence[str], tangents: Sequence[str]) -> str:
        return f"jax.jvp({function}, [{', '.join(primals)}], [{', '.join(tangents)}])[1]"

    def running(self, names: Sequence[str], statements: Sequence[str], wrong: str) -> list[str]:
        concrete = [name for index, name in enumerate(self.names) if self._is_concrete(index)]
        traced = [name for name in names if name not in concrete]
        lines = statements[1:] if statements[0] == "" else statements
        return [*definition("compute", traced, lines, wrong), f"got = jax.jit(compute)({', '.join(traced)})"]
