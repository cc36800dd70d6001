"""Connectionist temporal classification."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import WIDE_FLOATS, Array
from harness.model.op import op
from harness.reference._losses import reduced, unreduced

Lengths = Array | Sequence[int]


class _Lattice:
    """Each sample's states, [blank, label, blank, ..., blank], with the steps allowed between them."""

    def __init__(
        self, log_probs: Array, targets: Array, frames: Lengths, labels: Lengths, blank: int
    ) -> None:
        if log_probs.ndim not in (2, 3) or not log_probs.size or not 0 <= blank < log_probs.shape[-1]:
            raise ValueError(
                "log_probs must be [time, batch, classes], not empty, with blank among the classes"
            )
        log_probs = log_probs[:, None] if log_probs.ndim == 2 else log_probs
        time, batch, classes = log_probs.shape
        self.frames, self.labels = (
            np.reshape(lengths, batch).astype(np.int64) for lengths in (frames, labels)
        )
        if min(self.frames.min(), self.labels.min()) < 0 or self.frames.max() > time:
            raise ValueError(f"a length is negative, or an input length is above {time}")
        self.states = np.full((batch, 2 * self.labels.max() + 1), blank)
        if blank in (joined := self._joined(targets)):
            raise ValueError(f"a target holds the blank, {blank}")
        self.states[:, 1::2][np.arange(self.labels.max()) < self.labels[:, None]] = joined
        if self.states.min() < 0 or self.states.max() >= classes:
            raise IndexError(f"a target is outside the {classes} classes")
        position, last = np.arange(self.states.shape[1]), 2 * self.labels[:, None]
        self.first = np.broadcast_to(np.where(position == 0, 0.0, -np.inf), self.states.shape)
        self.last = np.where(position == last, 0.0, -np.inf)
        self.running = np.arange(time)[:, None] < self.frames
        self.emissions = np.take_along_axis(log_probs, self.states[None], 2)

    def _joined(self, targets: Array) -> Array:
        if targets.ndim == 2:
            if len(targets) != len(self.labels) or self.labels.max() > targets.shape[1]:
                raise ValueError(f"targets of shape {targets.shape} do not hold the target lengths")
            return targets[np.arange(targets.shape[1]) < self.labels[:, None]]
        if targets.shape != (self.labels.sum(),):
            raise ValueError(f"targets of shape {targets.shape} are not the sum of the target lengths")
        return targets

    def sweep(self, direction: int) -> tuple[list[Array], Array]:
        """The log-mass of the paths that reach each state: before each frame's emission, and at the end."""
        position = np.arange(self.states.shape[1])
        sources = position - direction * np.arange(3)[:, None]
        inside = (sources >= 0) & (sources < len(position))
        sources = np.where(inside, sources, 0)
        # A path may stay, move on by one, or skip the blank between two labels that differ.
        allowed = inside & ((np.arange(3)[:, None] < 2) | (self.states[:, sources] != self.states[:, None]))

        def advance(mass: Array) -> Array:
            return np.logaddexp.reduce(np.where(allowed, mass[:, sources], -np.inf), 1)

        mass, reached = self.first if direction > 0 else self.last, []
        for emission, running in zip(self.emissions[::direction], self.running[::direction]):
            reached.append(advance(mass))
            mass = np.where(running[:, None], reached[-1] + emission, mass)
        return reached[::direction], advance(mass)

    def losses(self, final: Array) -> Array:
        return -final[np.arange(len(final)), 2 * self.labels]


@op(dtypes=WIDE_FLOATS)
def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """As in PyTorch, the gradient is that of the logits whose log_softmax `log_probs` is.

    It is the derivative plus exp(log_probs), which the backward of that log_softmax takes away again.
    """
    lattice = _Lattice(log_probs, targets, input_lengths, target_lengths, blank)
    losses = lattice.losses(lattice.sweep(1)[1])
    if zero_infinity:
        losses = np.where(losses == np.inf, 0.0, losses)
    if reduction == "mean":
        losses = losses / np.maximum(lattice.labels, 1)
    return reduced(losses.reshape(log_probs.shape[1:-1]), reduction)


@ctc_loss.vjp
def _(
    g: Array, y: Array, log_probs: Array, *rest: Any, blank: int, reduction: str, zero_infinity: bool
) -> Array:
    targets, input_lengths, target_lengths = rest
    lattice = _Lattice(log_probs, targets, input_lengths, target_lengths, blank)
    (before, final), (after, _) = lattice.sweep(1), lattice.sweep(-1)
    losses = lattice.losses(final)
    occupancy = np.exp(np.stack(before) + lattice.emissions + np.stack(after) + losses[:, None])
    counted = lattice.running & ~(zero_infinity & (losses == np.inf))
    each = unreduced(g, reduction, losses)
    if reduction == "mean":
        each = each / np.maximum(lattice.labels, 1)
    to_emissions = np.where(counted[..., None], -each[:, None] * occupancy, 0.0)
    emits = lattice.states[..., None] == np.arange(log_probs.shape[-1])
    derivative = (to_emissions[:, :, None] @ emits.astype(np.float64))[:, :, 0]
    folded = np.where(counted[..., None], each[:, None] * np.exp(log_probs.reshape(derivative.shape)), 0.0)
    return (derivative + folded).reshape(log_probs.shape)
