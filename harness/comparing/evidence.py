"""What a step was given and how it computed: its batches, its random numbers and its precision."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from harness import torch_private
from harness.comparing.inventory import digest
from harness.model.errors import listed
from harness.model.settings import PRECISIONS
from harness.oracles.op_log import ROUNDOFFS, tensors_in
from harness.oracles.rounding.rules import rule_of
from harness.oracles.tape import is_plain

_PRODUCTS = ("conv", "attention", "rnn", "_mm", "linear")
# Padding and a separator.
_SPECIAL_TOKENS = 2


class Draw(NamedTuple):
    # The op and its numbers, such as a dropout's rate.
    kind: tuple[Any, ...]
    size: int
    digest: int


@dataclass
class Evidence:
    # Of the narrowest matrix product. A narrow step between wide products is a difference like any other.
    roundoff: float = PRECISIONS["float32"]
    # How many batches a GradScaler has dropped.
    skipped: int = 0
    has_half_sums: bool = False
    # Whether the update draws random numbers, as stochastic rounding does.
    has_random_update: bool = False
    batches: list[torch.Tensor] = field(default_factory=list)
    # The id of the first module that was given a batch.
    reader: int | None = None
    draws: list[Draw] = field(default_factory=list)
    redraws: list[Draw] = field(default_factory=list)

    def note_batch(self, reader: int | None, batch: torch.Tensor) -> None:
        """What a module is given counts for more than what met a parameter outside any."""
        if (
            batch.grad_fn is not None
            or batch.is_complex()
            or not (batch.ndim and batch.numel() and is_plain(batch))
        ):
            return
        if not (batch == torch.arange(batch.shape[-1], device=batch.device)).all():
            kept = self.batches if reader == self.reader else []
            self.reader, self.batches = reader, [*kept, batch.detach().to("cpu", copy=True)]

    def note_op(self, name: str, args: Any) -> None:
        if name == "_amp_update_scale":
            self.skipped += bool(args[2].any())
        if rule_of(name) in ("product", "contraction") or any(word in name for word in _PRODUCTS):
            for tensor in tensors_in(args[:2]):
                lowered = tensor.dtype == torch.float32 and _lowered(tensor.device.type, name)
                self.roundoff = max(self.roundoff, lowered or ROUNDOFFS.get(tensor.dtype, 0.0))

    def note_draw(self, name: str, args: Any, result: Any, in_backward: bool) -> None:
        *_, drawn = tensors_in(result)
        if name == "native_dropout":
            name, args = "bernoulli", [1 - args[1]]
        if is_plain(drawn):
            kind = name, *(arg for arg in args if isinstance(arg, float))
            draw = Draw(kind, drawn.numel(), digest(drawn != 0 if name == "bernoulli" else drawn))
            (self.redraws if in_backward else self.draws).append(draw)


def incomparable(candidate: Evidence, reference: Evidence) -> str | None:
    """Why gradients that differ show no fault."""
    if candidate.skipped != reference.skipped:
        side = "run" if candidate.skipped > reference.skipped else "reference"
        return f"the {side}'s GradScaler skips a batch whose gradients overflow. Give a smaller init_scale"
    if _are_other_batches(candidate, reference):
        return (
            "the runs are given other batches. Give the data a seeded generator of its own, "
            "so that neither run's code can move it"
        )
    sizes = [_sizes(run.draws) for run in (candidate, reference)]
    same_ops = {kind[0] for kind in sizes[0]} == {kind[0] for kind in sizes[1]}
    # Another rate, or a dropout more or less, is a fault. Packing changes the counts, and no rate.
    repacked = sizes[0].keys() == sizes[1].keys() and _shapes(candidate) != _shapes(reference)
    if (
        all(sizes)
        and candidate.draws != reference.draws
        and (sizes[0] == sizes[1] or repacked or not same_ops)
    ):
        return (
            "the runs draw other dropout masks or other noise, as they do if they split a batch differently "
            "or one is compiled. Turn dropout off in both, or have both draw the same numbers in one order"
        )
    return None


def remarks(candidate: Evidence, reference: Evidence) -> list[str]:
    """Differences that may be the fault."""
    lines = []
    if set(candidate.redraws) - set(candidate.draws) and not set(reference.redraws) - set(reference.draws):
        lines.append("the backward draws other random numbers than the forward did: is a region recomputed?")
    if _sizes(candidate.draws) != _sizes(reference.draws):
        lines.append(
            f"the run draws {_worded(candidate.draws)}, and the reference {_worded(reference.draws)}"
        )
    mine, theirs = _samples(candidate, reference), _samples(reference, candidate)
    if mine and theirs and (mine < theirs or theirs < mine):
        lines.append(f"the run's step sees {len(mine)} different samples, and the reference's {len(theirs)}")
    if mine and theirs and _shapes(candidate) != _shapes(reference):
        shapes = [listed([tuple(batch.shape) for batch in run.batches]) for run in (candidate, reference)]
        lines.append(f"the run's model is given inputs of shape {shapes[0]}, and the reference's {shapes[1]}")
    return lines


def _are_other_batches(candidate: Evidence, reference: Evidence) -> bool:
    """Each has samples that the other lacks. Tokens may be the same, though packed or padded otherwise."""
    mine, theirs = _samples(candidate, reference), _samples(reference, candidate)
    if not (mine - theirs and theirs - mine):
        return False
    alike = len({size for size, _ in mine | theirs}) == 1
    if any(batch.is_floating_point() for batch in (*candidate.batches, *reference.batches)):
        return alike
    streams = [
        [token for batch in run.batches for token in batch.flatten().tolist()]
        for run in (candidate, reference)
    ]
    first, second = map(Counter, streams)
    if min(len(first - second), len(second - first)) <= _SPECIAL_TOKENS < len(first) // 4:
        return False
    phrases = [set(zip(stream, stream[1:], stream[2:])) for stream in streams]
    return (alike and len(mine) == len(theirs)) or 3 * len(phrases[0] & phrases[1]) < min(map(len, phrases))


def _samples(run: Evidence, other: Evidence) -> set[tuple[int, int]]:
    """The size and digest of each. Neither its dtype nor the side that it is padded on counts."""
    floating = [batch.dtype for batch in (*run.batches, *other.batches) if batch.is_floating_point()]
    dtype = max(floating, key=lambda dtype: torch.finfo(dtype).eps, default=torch.int64)
    rows = [batch.to(dtype).reshape(len(batch), -1).sort().values for batch in run.batches]
    return {(len(row), digest(row)) for batch in rows for row in batch}


def _shapes(run: Evidence) -> set[torch.Size]:
    return {batch.shape[1:] for batch in run.batches}


def _sizes(draws: list[Draw]) -> Counter[tuple[Any, ...]]:
    return sum((Counter({draw.kind: draw.size}) for draw in draws), Counter())


def _worded(draws: list[Draw]) -> str:
    kinds = [
        f"{size} by {op}({', '.join(f'{x:g}' for x in given)})"
        for (op, *given), size in _sizes(draws).items()
    ]
    return f"random numbers, {' and '.join(kinds)}" if kinds else "no random numbers"


def _lowered(device: str, name: str) -> float:
    """The roundoff of the narrower format that torch's flags allow for a float32 product."""
    library, op = "cuda" if device == "cuda" else "mkldnn", "conv" if "conv" in name else "matmul"
    allowed = torch_private.get_fp32_precision(library, op)
    return {"tf32": PRECISIONS["tf32"] * (device == "cuda"), "bf16": PRECISIONS["bfloat16"]}.get(allowed, 0.0)
