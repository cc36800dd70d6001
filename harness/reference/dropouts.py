"""Dropout, judged by the properties of its mask."""

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._randomness import require_binomial, require_independent

Masked = tuple[Array, Array]


def _survivors(x: Array, kept: Array, p: float) -> Array:
    return np.where(kept, x / (1 - p), 0.0) if p < 1 else np.zeros_like(x)


def _some_mask(x: Array, p: float) -> Array:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, but is {p}")
    return np.random.default_rng(0).random(x.shape) >= p


def _require_fair(kept: Array, telling: Array, p: float, what: str) -> None:
    require_binomial(kept[telling], 1 - p, f"{what} are kept")
    require_independent(kept, telling, p, "masked alike")


@in_pytorch("input, p, training, inplace=...")
@op(random=True)
def dropout(x: Array, *, p: float = 0.5, training: bool = True) -> Array:
    kept = _some_mask(x, p)
    return _survivors(x, kept, p) if training else x


@dropout.properties
def _(actual: Array, x: Array, *, p: float, training: bool) -> None:
    if actual.shape != x.shape:
        raise AssertionError(f"the output has shape {actual.shape}, not {x.shape}")
    if training:
        _require_fair(np.asarray(actual != 0), np.isfinite(x) & (x != 0), p, "non-zero elements")


@dropout.follow
def _(actual: Array, x: Array, *, p: float, training: bool) -> Array:
    return _survivors(x, actual != 0, p) if training else x


@dropout.vjp
def _(g: Array, y: Array, x: Array, *, p: float, training: bool) -> Array:
    if not training or p == 0:
        return g
    # The output does not tell whether a zero was kept, so nothing is demanded there.
    return np.where((x == 0) & (p < 1), np.nan, _survivors(g, y != 0, p))


def _rate(p: float, train: bool | None) -> float:
    return 0.0 if train is False else p


@op(random=True)
def native_dropout(x: Array, *, p: float, train: bool | None) -> Masked:
    """The output, and the mask of what was kept. A `train` of None means True."""
    kept = _some_mask(x, _rate(p, train))
    return _survivors(x, kept, _rate(p, train)), kept


@native_dropout.properties
def _(actual: Masked, x: Array, *, p: float, train: bool | None) -> None:
    _require_fair(actual[1], np.ones(x.shape, bool), _rate(p, train), "elements")


@native_dropout.follow
def _(actual: Masked, x: Array, *, p: float, train: bool | None) -> Masked:
    return _survivors(x, actual[1], _rate(p, train)), actual[1]


@native_dropout.vjp
def _(g: Masked, y: Masked, x: Array, *, p: float, train: bool | None) -> Array:
    return _survivors(g[0], y[1], _rate(p, train))
