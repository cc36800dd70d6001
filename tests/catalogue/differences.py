"""A VJP against finite differences of its own forward. Shares no numerics with the engine, on purpose."""

import numpy as np

from harness.model.dtypes import dtype_of
from tests.catalogue.inventory import (
    REFUSALS,
    evaluate,
    gradients,
    outputs_of,
    random_cotangents,
    random_like,
)

STEP = 1e-7
ROUNDOFF = 1e-14
# A tie can look smooth along a few directions, so a disagreement is looked at along many more.
PROBES_BEFORE_BLAME = 24


def verdicts(op, call):
    """For each of `call.wrt`: "agrees", "differs", "flat" (rightly zero) or "undecided" (kinks, noise)."""
    result = evaluate(op, call)
    result = evaluate(op, call, like=result) if op.follow_rule else result
    cotangents = random_cotangents(result)
    found = []
    for position, gradient in zip(call.wrt, gradients(op, call, result, cotangents)):
        assert gradient.shape == call.arrays[position].shape, f"gradient to {call.names[position]}"
        for probes in (1, PROBES_BEFORE_BLAME):
            with np.errstate(all="ignore"):
                verdict = _verdict(op, call.with_wrt([position]), result, cotangents, gradient, probes)
            if verdict != "differs":
                break
        found.append(verdict)
    return found


def _verdict(op, call, result, cotangents, gradient, probes):
    (position,) = call.wrt
    x, rng = call.arrays[position], np.random.default_rng(probes)
    movable = np.isfinite(x) & np.isfinite(gradient)
    size = np.where(movable, STEP * np.where(x == 0, _typical(x) or 1.0, np.abs(x)), 0)

    def at(step):
        moved = call.with_array(position, np.asarray(x + step))
        return _joined(outputs_of(evaluate(op, moved, like=result)))

    step, y = size * random_like(x, rng), _joined(outputs_of(result))
    try:
        ahead, behind = at(step), at(-step)
        # Steps that sum to zero cancel to first order, unless there is a kink or a jump between them.
        bend = np.abs(ahead + behind - 2 * y)
        for _ in range(probes):
            other = size * random_like(x, rng)
            bend = np.maximum(bend, np.abs(ahead + at(other) + at(-step - other) - 3 * y))
    except REFUSALS:
        return "undecided" if gradient.any() else "flat"
    change = (ahead - behind) / 2
    noise = ROUNDOFF * (np.abs(y) + _typical(y)) + 1e-9 * _typical(size)
    smooth = np.isfinite(bend) & (bend <= 1e-3 * np.abs(change) + noise)
    # Large outputs are weighted down, so that they do not hide the others.
    unit = _typical(change[smooth]) or 1.0
    weights = np.where(smooth, unit / (unit + np.abs(change)), 0)
    weighted = _weighted(cotangents, weights)
    g = _joined([each for each in weighted if each is not None])[smooth]
    terms = np.real(np.conj(gradients(op, call, result, weighted)[0]) * step)[movable]

    signal = np.abs(g * change[smooth]).sum()
    tolerance = (np.abs(g) * (bend + noise)[smooth]).sum() + 1e-7 * (signal + np.abs(terms).sum())
    error = abs(terms.sum() - np.vdot(g, change[smooth]).real)
    if error > 2 * tolerance:
        return "differs"
    if error <= 2 * tolerance < 1e-3 * signal:
        return "agrees"
    return "undecided" if gradient.any() else "flat"


def _joined(outputs):
    return np.concatenate([np.zeros(0), *(y.ravel() for y in outputs if dtype_of(y).inexact)])


def _weighted(cotangents, weights):
    weighted, start = [], 0
    for g in cotangents:
        if g is not None:
            g, start = np.asarray(g * weights[start : start + g.size].reshape(g.shape)), start + g.size
        weighted.append(g)
    return weighted


def _typical(values):
    """The median size of the finite values that are not zero."""
    sizes = np.sort(np.abs(values[np.isfinite(values) & (values != 0)]))
    return sizes[sizes.size // 2] if sizes.size else 0.0
