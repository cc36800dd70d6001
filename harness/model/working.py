"""The roundoff of the call that a catalogue reference is being evaluated for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from harness.model.dtypes import FLOAT64_ROUNDOFF

roundoff: ContextVar[float] = ContextVar("roundoff", default=FLOAT64_ROUNDOFF)


@contextmanager
def in_roundoff(value: float) -> Iterator[None]:
    token = roundoff.set(max(value, FLOAT64_ROUNDOFF))
    try:
        yield
    finally:
        roundoff.reset(token)
