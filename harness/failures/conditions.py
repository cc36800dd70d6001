"""What a failure depends on: a layout, a kind of value, a size or a dtype.

Each claim is an experiment. The suspect is taken away and the check must pass; where taking it away changes
something else too, a control changes only that, and must still fail.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness.failures.patterns import Clue
from harness.failures.reruns import Reruns, element_count
from harness.failures.shrink import reshaped
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Finding, Sample
from harness.model.layouts import is_plain, layout_of
from harness.variants.edits import (
    free_positions,
    in_dtype,
    in_layout,
    tensors_of,
    with_tensors,
    with_values,
)
from harness.variants.resizing import Group

_LAYOUT_WORDS = {
    "offset": "at a storage offset",
    "stepped": "stepped (it has gaps)",
    "stride-0": "expanded (stride 0)",
}
_BLOCK = 128


def layout_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    sample = finding.sample
    tensors = tensors_of(sample)
    strided = {at: tensor for at, tensor in enumerate(tensors) if tensor is not None and not is_plain(tensor)}
    if not strided:
        other = in_layout(sample, "stepped")
        varied = any(tensor is not None and not is_plain(tensor) for tensor in tensors_of(other))
        may_differ = reruns.task.backend.strides and varied and not reruns.repeats(finding, other)
        if may_differ and _passes_twice(reruns, other):
            return Clue("layout", "only when dense: the same values pass with gaps between them")
        return None
    if not _passes_twice(reruns, in_layout(sample, "dense")):
        return None
    for position, tensor in strided.items():
        alone = with_tensors(sample, lambda at, array, kept=position: None if at == kept else array.copy())  # type: ignore[misc]
        if len(strided) == 1 or reruns.fails(alone):
            name = sample.call.names[position] if position < len(sample.call.names) else "the cotangent"
            layout = _LAYOUT_WORDS.get(layout_of(tensor), layout_of(tensor))
            return Clue("layout", f"only when {name} is {layout}: the same values pass when dense")
    return Clue("layout", "only in these layouts: the same values pass when dense")


@dataclass(frozen=True)
class _Suspect:
    cause: str
    # With a place for the inputs' names.
    text: str
    applies: Callable[[Array], bool]
    remove: Callable[[Array], Array]
    control: Callable[[Array], Array] | None = None
    # The other end of the range, in a word, and the sizes that stand for it. "Only" means that those pass.
    opposite: tuple[str, tuple[float, ...]] = ("", ())


def values_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    sample = finding.sample
    inputs = {at: widen(sample.call.arrays[at]) for at in free_positions(sample.call)}
    for suspect in _suspects(list(inputs.values())):
        positions = [at for at, values in inputs.items() if suspect.applies(values)]
        if not positions or not _passes_twice(reruns, with_values(sample, positions, suspect.remove)):
            continue
        if suspect.control and not reruns.fails(with_values(sample, positions, suspect.control)):
            continue
        alone = (at for at in positions if reruns.passes(with_values(sample, [at], suspect.remove)))
        blamed = list(alone) if 1 < len(positions) <= 4 else []
        names = [sample.call.names[at] for at in blamed or positions]
        text, (word, sizes) = suspect.text.format(" and ".join(names[:4])), suspect.opposite
        for size in sizes:
            if reruns.ask(with_values(sample, positions, partial(_to_scale, size))).finding:
                other = f"a second cause makes it fail at {word} values too, of about {size:.0e}"
                return Clue(suspect.cause, f"{text.removeprefix('only ')}; {other}")
        return Clue(suspect.cause, text)
    return None


def _suspects(inputs: Sequence[Array]) -> Iterator[_Suspect]:
    """Each removal keeps what the later ones take away, so the first that passes is the cause."""
    yield _Suspect(
        "non-finite",
        "only with infinities or NaN in {}: it passes with finite values in their place",
        lambda values: not np.isfinite(values).all(),
        lambda values: np.where(np.isfinite(values), values, _typical(values) * _wobble(values, 1.0)),
        lambda values: values * _wobble(values, 1.0),
    )
    yield _Suspect(
        "large",
        "only at large values of {}: it passes when scaled down",
        lambda values: _peak(values) >= 8,
        partial(_to_scale, 1.0),
        opposite=("small", (2.0**-10, 2.0**-20)),
    )
    yield _Suspect(
        "large",
        "only far from zero: it passes with the mean of {} taken out",
        lambda values: bool(
            _peak(values) >= 8 and np.isfinite(values).all() and abs(values.mean()) > 4 * values.std() > 0
        ),
        lambda values: values - values.mean(),
    )
    yield _Suspect(
        "small",
        "only at small values of {}: it passes when scaled up",
        lambda values: 0 < _peak(values) < 0.125,
        partial(_to_scale, 1.0),
        opposite=("large", (2.0**8,)),
    )
    yield _Suspect(
        "at-zero",
        "only with exact zeros in {}: it passes with another value in their place",
        lambda values: not values.all(),
        lambda values: np.where(values == 0, 0.37 * _typical(values), values),
        lambda values: values * _wobble(values, 1.0),
    )
    pooled = np.abs(np.concatenate([values[np.isfinite(values)] for values in inputs] or [np.empty(0)]))
    distinct, counts = np.unique(pooled, return_counts=True)
    # One shift for all inputs, so that the control keeps the ties between them too.
    step = 0.11 * _typical(pooled)
    yield _Suspect(
        "ties",
        "only with ties in {}: it passes once equal values are moved apart",
        lambda values: bool(np.isin(np.abs(values), distinct[counts > 1]).any()),
        lambda values: values + step * _wobble(values, 0.0) * 10,
        lambda values: values + step * np.where(values.real < 0, -1, 1),
    )


def _peak(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _typical(values: Array) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if sizes.size else 1.0


def _to_scale(size: float, values: Array) -> Array:
    """By a power of two, which keeps zeros, signs and ties."""
    return values * size * 2.0 ** (1 - np.ceil(np.log2(_peak(values))))


def _wobble(values: Array, centre: float) -> Array:
    """Evenly spaced numbers within 0.1 of `centre`, in an order that differs from one input to the next."""
    seed = np.frombuffer(np.ascontiguousarray(values).tobytes()[:64], np.uint8).tolist()
    spaced = np.linspace(-0.1, 0.1, values.size + 2)[1:-1] + 0.013
    return centre + np.random.default_rng(seed).permutation(spaced).reshape(values.shape)


def block_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    """Whole blocks pass, and the sizes beside them fail. Both are longer than the axis that failed."""
    sample, call = finding.sample, finding.sample.call

    def at_size(group: Group, size: int) -> Iterator[Sample]:
        return (reshaped(reruns, sample, resized) for resized in reruns.resized(call, group, size)[:2])

    uneven = [group for group in reruns.groups(call) if group.size % _BLOCK]
    for group in sorted(uneven, key=lambda group: -group.size)[:4]:
        whole = -(-group.size // _BLOCK) * _BLOCK
        # Several axes of one tensor may grow together, as those of a square filter do.
        rank = max(sum(at == position for at, _ in group.axes) for position, _ in group.axes)
        if element_count(call) * (whole / group.size) ** rank > 100_000:
            continue
        if all(
            any(map(reruns.passes, at_size(group, size))) and reruns.first_failing(at_size(group, size + 3))
            for size in (whole, whole + _BLOCK)
        ):
            position, axis = min(group.axes)
            where = f"axis {axis} of {call.names[position]}"
            return Clue(
                "block", f"only with a partial block in {where}: size {whole} passes, and {whole + 3} fails"
            )
    return None


def dtype_clue(reruns: Reruns, finding: Finding) -> Clue | None:
    """A wider dtype has a tighter bound, so a pass there is evidence. A pass in a narrower one is not."""
    call = finding.sample.call
    dtypes = [dtype_of(array) for array in call.arrays if dtype_of(array).inexact]
    narrowest = max(dtypes, key=lambda dtype: dtype.roundoff, default=None)
    if narrowest is None or narrowest.name in ("float64", "complex128"):
        return None
    wider = "float32" if narrowest.half else "float64"
    if wider in reruns.task.backend.dtypes and _passes_twice(reruns, in_dtype(finding.sample, wider)):
        wider = "complex128" if narrowest.complex else wider
        return Clue("dtype", f"the same values pass in {wider}, so look at what is done in {narrowest.name}")
    return None


def _passes_twice(reruns: Reruns, sample: Sample) -> bool:
    """Once could be the luck of a race."""
    return reruns.passes(sample) and reruns.passes(sample)
