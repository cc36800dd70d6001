"""Cases that a fast path takes: sizes that fill its tiles, in the dtypes that it is written for."""

from harness import Case
from harness.model.dtypes import HALVES

FAST_DTYPES = ("float32", *HALVES)


def fast(*args, **kwargs) -> Case:
    return Case(*args, **kwargs).only(*FAST_DTYPES)
