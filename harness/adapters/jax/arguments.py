"""A user's JAX arguments as a Call, and their function as something that takes a Call's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.adapters.outputs import Form, form_of, in_order_of
from harness.model import objects
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array, dtype_of
from harness.model.errors import Fault, UsageError
from harness.model.ragged import Ragged
from harness.model.tree import Packed, Slot, flatten_outputs, map_leaves

# A typed random key travels as {KEY: its bits, "impl": the name of its generator}.
KEY = "__random_key__"


def gather(op: str, inputs: Sequence[Any], kwargs: Mapping[str, Any], labels: Sequence[str]) -> Call:
    arrays: list[Array] = []
    names: list[str] = []
    pinned: list[int] = []
    # By id: an array that is passed twice stays one array.
    slots: dict[int, Slot] = {}
    devices: list[str] = []

    def slot(tensor: Any, path: str) -> Slot:
        array = np.array(tensor if isinstance(tensor, jax.Array) else jnp.asarray(tensor))
        if array.dtype.name not in DTYPES:
            raise UsageError(f"cannot check {path}, an array of {array.dtype}")
        if isinstance(tensor, jax.Array):
            devices.append(device_name(min(tensor.devices(), key=lambda device: device.id)))
        arrays.append(array)
        names.append(path)
        return Slot(len(arrays) - 1)

    def take(leaf: Any, path: str) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise UsageError(f"{path} is being traced: call check outside of jit, grad and vmap")
        if _is_key(leaf):
            pinned.append(len(arrays))
            return {KEY: slot(jax.random.key_data(leaf), path), "impl": str(jax.random.key_impl(leaf))}
        if isinstance(leaf, jax.Array | np.ndarray):
            if id(leaf) not in slots:
                slots[id(leaf)] = slot(leaf, path)
            return slots[id(leaf)]
        return packed(leaf, path) if _is_node(leaf) else leaf

    def packed(node: Any, path: str) -> Packed:
        parts: list[Slot] = []

        def hole(leaf: Any, at: str) -> Any:
            if not isinstance(leaf, jax.Array) or _is_key(leaf):
                return leaf
            parts.append(take(leaf, at))
            return objects.Hole(len(parts) - 1)

        prototype = objects.copied(node, hole, path)
        return Packed(prototype, tuple(parts))

    args = tuple(map_leaves(take, value, label, _is_node) for value, label in zip(inputs, labels))
    keywords = {key: map_leaves(take, value, key, _is_node) for key, value in kwargs.items()}
    if not arrays:
        raise UsageError("the example holds no array: pass the inputs after the function, as in check(fn, x)")
    wrt = tuple(at for at, array in enumerate(arrays) if dtype_of(array).inexact)
    device = next((device for device in devices if device != "cpu"), "cpu")
    return Call(op, args, keywords, arrays, tuple(names), wrt, device, tuple(pinned))


def _is_node(value: Any) -> bool:
    """Whether it is an instance of a class that was registered as a pytree."""
    plain = value is None or isinstance(value, tuple) or type(value) in (list, dict, Ragged)
    return not plain and not jax.tree_util.all_leaves([value]) and objects.blank(type(value)) is not None


def device_name(device: Any) -> str:
    return "cpu" if str(device).lower() in ("cpu:0", "tfrt_cpu_0") else str(device)


class FlatFunction:
    """Its outputs are the leaves of what the function returns."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        # The form of its first result, and that of the other side's, in whose order it gives its own.
        self.form: Form | None = None
        self.order: Form | None = None
        # Why its results cannot be paired with the reference's.
        self.misnamed: str | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        result = self.fn(*with_keys(args), **with_keys(kwargs))
        if self.misnamed:
            raise Fault(self.misnamed)
        self.form, result = self.form or form_of(result), in_order_of(self.order, result)
        leaves = jax.tree.leaves(flatten_outputs(result))
        numbers = [x for x in leaves if hasattr(x, "dtype") or isinstance(x, int | float | complex)]
        return [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in numbers]


def linearized(fn: Any, call: Call, tensors: Sequence[Any]) -> Any:
    """`jax.vjp` of the floating outputs, with respect to the tensors in `call.wrt`."""

    def of_wanted(wanted: list[Any]) -> list[Any]:
        varied = dict(zip(call.wrt, wanted))
        outputs = call.apply(fn, [varied.get(at, tensor) for at, tensor in enumerate(tensors)])
        return [y for y in map(jnp.asarray, outputs) if jnp.issubdtype(y.dtype, jnp.inexact)]

    return jax.vjp(of_wanted, [tensors[at] for at in call.wrt])


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def with_keys(arguments: Any) -> Any:
    def is_key(value: Any) -> bool:
        return type(value) is dict and KEY in value

    def wrapped(leaf: Any, _: str) -> Any:
        return jax.random.wrap_key_data(leaf[KEY], impl=leaf["impl"]) if is_key(leaf) else leaf

    return map_leaves(wrapped, arguments, "", lambda value: is_key(value) or _is_node(value))
