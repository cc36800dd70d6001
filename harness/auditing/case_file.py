"""The signatures that a step used, written as a case file that `harness run` takes."""

import keyword
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from harness.auditing import bindings, formulas
from harness.auditing.call_sites import Owner
from harness.auditing.schemas import Given, Schema, flat
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.op import Op
from harness.reference import catalogue_ops

_HEADER = '''"""The shapes and arguments of a training step, saved by an audit for `harness run`."""

from math import inf, nan

from harness import reference
from harness import Case, booleans, cases, constant, indices, normal, uniform, values
'''
# Indices are kept as they were, up to this many, since they may have to be unique or to hold a marker.
_KEPT_INDICES = 4096
_SAMPLE = 4096
# Inputs that torch gives no gradient to.
_CONSTANTS = frozenset({"running_mean", "running_var", "attn_mask"})
_CLASS_WEIGHTS = ("nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")


class Signatures:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        # By op, then by all of a case but its values: its name and its text.
        self._cases: defaultdict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        self._without_op: set[str] = set()

    def add(self, schema: Schema, signature: Hashable, given: Given, owner: Owner) -> None:
        if signature in self._seen:
            return
        self._seen.add(signature)
        binding = _binding(schema, schema.arguments(given))
        if binding is None or (dtype := _dtype(*binding)) is None:
            self._without_op.add(schema.label)
            return
        op, kwargs = binding
        named = [(name, kwargs[name]) for name in op.signature.parameters if name in kwargs]
        key = repr([(name, _text(value, shape_only=True)) for name, value in named]) + dtype
        arguments = ", ".join(f"{name}={_argument(op, name, value)}" for name, value in named)
        self._cases[op.name].setdefault(key, (owner.name or owner.kind, f'Case({arguments}).only("{dtype}")'))

    def render(self) -> str:
        parts = [_HEADER]
        if self._without_op:
            left_out = f"Left out, as the catalogue has no such op: {', '.join(sorted(self._without_op))}."
            parts.append(textwrap.fill(left_out, 110, initial_indent="# ", subsequent_indent="# ") + "\n")
        for op, cases in sorted(self._cases.items()):
            counts, lines = Counter[str](), []
            for module, text in cases.values():
                name = re.sub(r"\W", "_", module, flags=re.ASCII) or "step"
                name = f"in_{name}" if not name[0].isalpha() or keyword.iskeyword(name) else name
                counts[name] += 1
                lines.append(f"    {name}{f'__{counts[name]}' if counts[name] > 1 else ''}={text},\n")
            parts.append(f"{op}_cases = cases(\n    reference.{op},\n{''.join(lines)})\n")
        return "\n".join(parts)


def _binding(schema: Schema, arguments: Given) -> bindings.Binding | None:
    if schema.base in ("native_dropout", "bernoulli") and isinstance(p := arguments.get("p"), float):
        like, rate = (arguments["self"], 1 - p) if schema.base == "bernoulli" else (arguments["input"], p)
        return catalogue_ops()["dropout"], {"x": np.ones(like.shape, like.dtype), "p": round(rate, 12)}
    if schema.base == "cat":
        arguments = arguments | {"tensors": formulas.joined(arguments["tensors"])}
    binding = bindings.bound(schema, arguments)
    # The catalogue's index_put indexes leading axes only.
    indices = binding[1].get("indices", []) if binding else []
    return None if isinstance(indices, list | tuple) and any(at is None for at in indices) else binding


def _dtype(op: Op, kwargs: Given) -> str | None:
    """The dtype that the case runs in: the narrowest floating one, or else that of its first tensor."""
    dtypes = [dtype_of(leaf) for leaf in flat(list(kwargs.values())) if isinstance(leaf, np.ndarray)]
    chosen = max(dtypes, key=lambda dtype: dtype.roundoff, default=None)
    return chosen.name if chosen and chosen.name in op.dtypes else None


def _argument(op: Op, name: str, value: Any) -> str:
    text = _text(value)
    constant = name in _CONSTANTS or (name == "weight" and op.name in _CLASS_WEIGHTS)
    return f"constant({text})" if constant and isinstance(value, np.ndarray) else text


def _text(value: Any, shape_only: bool = False) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(item, shape_only) for item in value)}]"
    if isinstance(value, np.ndarray):
        return str(value.shape) if shape_only else _recipe(value)
    return "float" if shape_only and isinstance(value, float) else repr(value)


def _recipe(array: Array) -> str:
    """Made-up values of the same size and sign. No weight or activation goes into the file."""
    dtype, shape = dtype_of(array), "".join(f"{size}, " for size in array.shape)
    if dtype.name == "bool":
        return f"booleans({shape}share={array.mean() if array.size else 0.5:.2g})"
    if not dtype.inexact:
        if 0 < array.size <= _KEPT_INDICES:
            return f'values({array.tolist()}, "{dtype.name}")'
        return f'indices({shape}high={int(array.max(initial=0)) + 1}, dtype="{dtype.name}")'
    sample = widen(array.flat[:: array.size // _SAMPLE | 1]).real
    # Masks do not count.
    sample = sample[np.abs(sample) < min(1e9, dtype.largest / 2)]
    if not sample.size or sample.min() == sample.max():
        return f"uniform({shape}low=0.5, high=1.5)"
    if sample.min() >= 0:
        high = float(sample.max())
        return f"uniform({shape}low={max(sample.min(), high / 1000):.3g}, high={high:.3g})"
    std = float(sample.std())
    mean = round(float(sample.mean()), 1 - math.floor(math.log10(std or 1))) + 0.0
    return f"normal({shape}mean={mean:.3g}, std={std:.3g})"
