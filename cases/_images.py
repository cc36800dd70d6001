"""Sizes for ops that come in 1, 2 and 3 dimensions."""

from collections.abc import Callable
from typing import Any

from harness import Input, normal


class Axes:
    """Cuts a (depth, height, width) triple down to an op's rank, so that one case serves every rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def __call__(self, depth: Any, height: Any, width: Any) -> tuple[Any, ...]:
        return (depth, height, width)[-self.rank :]

    def tensor(self, *shape: int, draw: Callable[..., Input] = normal, **options: float) -> Input:
        """A tensor whose last three sizes are a triple."""
        return draw(*shape[:-3], *self(*shape[-3:]), **options)
