"""Random ops, judged by the properties of what they drew."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import bdtr, betainc, chdtri, gammainc, ndtri, pdtr

from harness.auditing.blocks import OpCall
from harness.auditing.schemas import Given
from harness.model.dtypes import Array, DType, dtype_of, round_to
from harness.reference._randomness import FALSE_ALARM, require_binomial, require_independent

# Given the draws, the op's arguments and its dtype, it raises AssertionError if their distribution is wrong.
Rule = Callable[[Array, Given, DType], None]
# A half-precision draw is so coarse that more than this many would show its rounding.
_HALF_SAMPLE = 4096
_SAMPLE = 1 << 18
# How often an error of the size that `sensitivity` names slips through.
_MISSED = 0.01


def require_mask(
    mask: Array, chance: float, what: str, dtype: DType | None = None, telling: Array | None = None
) -> None:
    """That `mask` is true with this chance, in places that do not repeat: just what dropout's must be."""
    mask = np.asarray(mask, bool)
    counted = np.broadcast_to(True if telling is None else telling, mask.shape)
    limit = _HALF_SAMPLE if dtype and dtype.half else _SAMPLE
    ends = ((mask.ravel()[end], counted.ravel()[end]) for end in (slice(limit), slice(-limit, None)))
    for hits, among in [(mask, counted)] if mask.size <= limit else ends:
        require_binomial(hits[among], chance, what)
        require_independent(hits, among, chance, "masked alike")


def _require(holds: Any, what: str) -> None:
    if wrong := np.size(holds) - np.count_nonzero(holds):
        raise AssertionError(f"{wrong} of {np.size(holds)} draws are {what}")


def _bernoulli(drawn: Array, arguments: Given, _: DType) -> None:
    chance = arguments["p" if "p" in arguments else "self"]
    _require((drawn == 0) | (drawn == 1), "neither 0 nor 1")
    if drawn.size and np.ptp(chance) == 0:
        require_mask(drawn == 1, float(np.ravel(chance)[0]), "draws are 1")
    elif drawn.size:
        _require(np.where(drawn == 1, chance > 0, chance < 1), "impossible")
        # A sum of unequal draws is no wider than the binomial of their mean.
        shuffled = np.random.default_rng(0).permutation(drawn.ravel() == 1)
        require_mask(shuffled, float(chance.mean()), "draws are 1")


def _dropout(mask: Array, arguments: Given, _: DType) -> None:
    require_mask(mask, 1 - _dropout_rate(arguments), "elements are kept")


def _dropout_rate(arguments: Given) -> float:
    return 0.0 if arguments["train"] is False else float(arguments["p"])


def dropped_out(actual: Sequence[Array], arguments: Given) -> list[Array]:
    """The results of `native_dropout` that follow from its mask."""
    p, mask = _dropout_rate(arguments), actual[1]
    return [arguments["input"] * mask * (1 / (1 - p) if p < 1 else 0.0), mask]


def _require_quantiles(drawn: Array, quantile: Callable[[float], Any], dtype: DType) -> None:
    """Each quantile is taken where the dtype's rounding cannot move a draw across it."""
    for share in (0.1, 0.5, 0.9):
        edges = [round_to(quantile(share + shift), dtype) for shift in (-0.002, 0.002)]
        if not dtype.half or np.all(edges[0] != edges[1]) or (share == 0.5 and np.all(quantile(share) == 0)):
            require_mask(drawn < quantile(share), share, f"draws are below the {share:.0%} quantile", dtype)


def _uniform(drawn: Array, arguments: Given, dtype: DType) -> None:
    low, high = arguments.get("from", 0.0), arguments.get("to", 1.0)
    ends = round_to([low, high], dtype).astype(float)
    _require((drawn >= ends[0]) & (drawn <= ends[1]), f"outside [{low:g}, {high:g}]")
    if low < high:
        _require_quantiles(drawn, lambda share: low + share * (high - low), dtype)


def _normal(drawn: Array, arguments: Given, dtype: DType) -> None:
    mean, std = arguments.get("mean", 0.0), arguments.get("std", 1.0)
    _require(np.isfinite(drawn), "not finite")
    if np.iscomplexobj(drawn):
        # Each part has half of the variance.
        parts = np.stack([drawn.real, drawn.imag])
        _normal(parts, {"mean": mean, "std": std / math.sqrt(2)}, dtype_of(parts))
    elif np.all(std > 0):
        _require_quantiles(drawn, lambda share: mean + std * ndtri(share), dtype)
        count, spread = drawn.size, np.sqrt(np.mean(np.abs((drawn - mean) / std) ** 2))
        # Where the draws are rounded coarsely, that widens them.
        rounding = 4 * dtype.roundoff * np.max(1 + np.abs(mean) / std)
        low, high = _spreads(count, FALSE_ALARM)
        if count and not low - rounding <= spread <= high + rounding:
            raise AssertionError(f"{count} draws have {spread:.3g} times the standard deviation asked for")


def _spreads(count: int, chance: float) -> tuple[float, float]:
    """The root mean square of standard normal draws is below the first, or above the second, this rarely."""
    low, high = (math.sqrt(chdtri(count, tail) / count) if count else 1 for tail in (1 - chance, chance))
    return low, high


def _by_quantiles(quantile: Callable[[float, Given], Any]) -> Rule:
    return lambda drawn, arguments, dtype: _require_quantiles(drawn, lambda q: quantile(q, arguments), dtype)


def _by_distribution(cumulative: Callable[[Array, Given], Array], whole: bool) -> Rule:
    """Under its own distribution function, with the steps filled in at random, any draw is uniform."""

    def rule(drawn: Array, arguments: Given, dtype: DType) -> None:
        drawn = np.asarray(drawn, float)
        _require(drawn >= 0, "negative")
        shares = cumulative(drawn, arguments)
        if whole:
            _require(drawn == np.floor(drawn), "not whole numbers")
            below = np.where(drawn > 0, cumulative(np.maximum(drawn - 1, 0), arguments), 0.0)
            shares = below + (shares - below) * np.random.default_rng(0).random(drawn.shape)
        for share in (0.1, 0.5, 0.9):
            require_mask(shares < share, share, f"draws are below the {share:.0%} quantile", dtype)

    return rule


def _dirichlet(drawn: Array, arguments: Given, dtype: DType) -> None:
    drawn, weights = np.asarray(drawn, float), arguments["self"]
    _require(np.abs(drawn.sum(-1) - 1) <= 4 * drawn.shape[-1] * dtype.roundoff, "not shares of 1")
    if drawn.shape[-1] > 1:
        # The shares of one draw depend on each other. The first alone has a beta distribution.
        first, others = weights[..., 0], weights[..., 1:].sum(-1)
        # Under small weights most shares are rounded to 0 or 1.
        smooth = np.minimum(first, others) >= 0.5
        rule = _by_distribution(lambda x, _: betainc(first[smooth], others[smooth], x), whole=False)
        rule(drawn[..., 0][smooth], arguments, dtype)


def _exponential(drawn: Array, arguments: Given, dtype: DType) -> None:
    _require(drawn >= 0, "negative")
    _require_quantiles(drawn, lambda share: -np.log1p(-share) / arguments["lambd"], dtype)


def _integers(drawn: Array, arguments: Given, dtype: DType) -> None:
    low = arguments.get("low") or arguments.get("from") or 0
    high = arguments.get("high", arguments.get("to"))
    _require((drawn >= low) & (drawn == np.floor(drawn)), f"not whole numbers from {low} on")
    if high is not None and not dtype.half:
        _require(drawn < high, f"not below {high}")
        half = int(high - low) // 2
        require_mask(drawn < low + half, half / (high - low), "draws are in the lower half")


def _permutation(drawn: Array, arguments: Given, _: DType) -> None:
    _require(np.sort(drawn) == np.arange(arguments["n"]), "not those of a permutation")


def _multinomial(drawn: Array, arguments: Given, _: DType) -> None:
    weights = arguments["self"]
    _require((drawn >= 0) & (drawn < weights.shape[-1]), "out of range")
    if not arguments["replacement"]:
        _require(np.diff(np.sort(drawn)) > 0, "repeats")
    if arguments["replacement"] or np.all((weights > 0).sum(-1) >= drawn.shape[-1]):
        _require(np.take_along_axis(weights, drawn, -1) > 0, "of weight zero")


RULES: dict[str, Rule] = {
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    **dict.fromkeys(("uniform", "rand", "rand_like"), _uniform),
    **dict.fromkeys(("normal", "randn", "randn_like"), _normal),
    "exponential": _exponential,
    **dict.fromkeys(("randint", "randint_like", "random"), _integers),
    "randperm": _permutation,
    "multinomial": _multinomial,
    "cauchy": _by_quantiles(lambda q, a: a["median"] + a["sigma"] * math.tan(math.pi * (q - 0.5))),
    "log_normal": _by_quantiles(lambda q, a: math.exp(a["mean"] + a["std"] * ndtri(q))),
    "geometric": _by_distribution(lambda k, a: 1 - (1 - a["p"]) ** k, whole=True),
    "poisson": _by_distribution(lambda k, a: pdtr(k, a["self"]), whole=True),
    "binomial": _by_distribution(lambda k, a: bdtr(k, a["count"].astype(int), a["prob"]), whole=True),
    "sample_dirichlet": _dirichlet,
    "standard_gamma": _by_distribution(lambda x, a: gammainc(a["self"], x), whole=False),
}


def sensitivity(call: OpCall) -> float:
    """The relative error that this many draws would show: in their scale, or else in a probability.

    It is 1 if they show no more than their range.
    """
    drawn, arguments = call.outputs[-1], call.schema.arguments(call.given)
    rule, count = RULES[call.schema.base], drawn.size
    if rule is _dirichlet:
        count //= max(drawn.shape[-1], 1)
    if rule is _normal and count:
        (low, high), (least, most) = _spreads(count, FALSE_ALARM), _spreads(count, _MISSED)
        return min(1.0, max(high / least - 1, 1 - low / most) + 4 * dtype_of(drawn).roundoff)
    if rule in (_permutation, _multinomial) or not count:
        return 1.0
    chance = 0.5
    if rule in (_bernoulli, _dropout):
        chance = float(np.mean(arguments["p" if "p" in arguments else "self"]))
        chance = 1 - chance if rule is _dropout else chance
    count = min(count, _HALF_SAMPLE if dtype_of(drawn).half else _SAMPLE)
    # A scale moves the share below a quantile by less than itself.
    leverage = 1 if rule in (_bernoulli, _dropout, _uniform, _integers) else 2
    return min(1.0, leverage * _binomial_reach(count, chance))


def _binomial_reach(count: int, chance: float) -> float:
    """By what share of itself a chance must be off for `count` draws to show it."""
    deviations = -ndtri(FALSE_ALARM) - ndtri(_MISSED)
    # The second term covers the skew of a rare event.
    reach = deviations * math.sqrt(chance * (1 - chance) / count) + deviations**2 / count / 3
    return float(reach / max(chance, 1e-9))
