"""Near ties in a top k or an argmax. The reference routes a token as the candidate did, if rounding may."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.model import allowances
from harness.oracles.rounding.precision import error_of
from harness.oracles.tape import is_plain

_ATEN = torch.ops.aten
# By op: where its axis is among the arguments.
_CHOOSERS = {
    _ATEN.topk.default: 2,
    **dict.fromkeys((_ATEN.sort.default, _ATEN.max.dim, _ATEN.min.dim, _ATEN.argmax.default), 1),
    _ATEN.argmin.default: 1,
}
_MOST_OPTIONS, _MOST_ROWS = 8192, 1024
Choice = tuple[torch.Tensor, torch.Tensor]


def kind_of(func: Any, args: Any) -> tuple[Any, ...] | None:
    """What the same choice has in the other run too. None unless the op chooses along the last axis."""
    if func not in _CHOOSERS or not (
        is_plain(scores := args[0]) and scores.is_floating_point() and scores.ndim
    ):
        return None
    at, name = _CHOOSERS[func], func.__name__
    axis = args[at] if len(args) > at else None if name.startswith("arg") else -1
    if axis not in (-1, scores.ndim - 1) or not 1 < scores.shape[-1] <= _MOST_OPTIONS or not scores.numel():
        return None
    # A maximum is a top 1, and so on.
    count = args[1] if func is _ATEN.topk.default else scores.shape[-1] if name.startswith("sort") else 1
    return scores.shape[-1], count


def choice_of(args: Any, result: Any) -> Choice:
    """The scores and the indices, a row for each choice."""
    scores = args[0].detach().reshape(-1, args[0].shape[-1])
    return scores, _indices(result).reshape(len(scores), -1)


def followed(
    args: Any, result: Any, theirs: Sequence[Choice], roundoff: float, run: Callable[..., Any]
) -> Any:
    """`result` with the candidate's indices wherever they score the same, within rounding."""
    scores, own = choice_of(args, result)
    pool, chosen = (torch.cat([choice[at] for choice in theirs]).to(scores.device) for at in (0, 1))
    rows, pool = (x.double().nan_to_num(0, 0, 0) for x in (scores, pool))
    chosen = chosen[torch.cat([torch.cdist(some, pool).argmin(1) for some in rows.split(_MOST_ROWS)])]
    # Either of two scores may have moved.
    room = 2 * allowances.NEAR_KINK.size * error_of(roundoff) * rows.abs().amax(1, keepdim=True)
    gaps = (scores.gather(1, chosen).double() - scores.gather(1, own)).abs()
    near = (gaps <= room).all(1, keepdim=True) & bool(allowances.NEAR_KINK)
    indices = torch.where(near, chosen, own).reshape(_indices(result).shape)
    if torch.is_tensor(result):
        return indices
    values = run(_ATEN.gather.default, (args[0], -1, indices.reshape(*args[0].shape[:-1], -1)), {})
    return values.reshape(indices.shape), indices


def _indices(result: Any) -> torch.Tensor:
    return result if torch.is_tensor(result) else result[1]  # type: ignore[no-any-return]
