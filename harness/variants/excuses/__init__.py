"""Why a function that fails a variant may still be sound. Only `as_excused` lets a failure through.

Each excuse belongs to an allowance, and gives its reason or None. A variant lists those that apply to it.
"""

from harness.variants.excuses.inputs import (
    GRAPH_EDGES,
    ORDER_OF_REPEATS,
    UNKNOWN_LABEL,
    UNREAD_ARGUMENT,
    UNREAD_INPUT,
)
from harness.variants.excuses.modes import (
    AUTOCAST_CHOICE,
    DETACHED_UPDATE,
    NO_EVAL_MODE,
    NO_SUCH_GRADIENT,
)
from harness.variants.excuses.rule import Excuse, as_excused, excused
from harness.variants.excuses.sizes import (
    EMPTY_AXIS,
    EQUAL_SIZES,
    FIXED_RANK,
    HALVED_AXIS,
    KEPT_SHAPE,
    ONE_RANK,
    PILED_UP,
    SHORT_ROWS,
    STOCK_HALF_SUM,
    components,
)
from harness.variants.excuses.values import (
    DROPS_EVERY_NAN,
    EMPTY_INNER_ROW,
    EMPTY_ROW,
    INFINITE_ANYWAY,
    NO_ANSWER,
    ORDER_OF_NAN,
    ORDER_OF_TIES,
    OTHER_CONSTANTS,
    OVERFLOWS_ANYWAY,
    SATURATED,
    SOME_EMPTY_ROWS,
    STORED_ZERO,
    UNIT_LENGTH,
)

__all__ = [
    "AUTOCAST_CHOICE",
    "DETACHED_UPDATE",
    "DROPS_EVERY_NAN",
    "EMPTY_AXIS",
    "EMPTY_INNER_ROW",
    "EMPTY_ROW",
    "EQUAL_SIZES",
    "FIXED_RANK",
    "GRAPH_EDGES",
    "HALVED_AXIS",
    "INFINITE_ANYWAY",
    "KEPT_SHAPE",
    "NO_ANSWER",
    "NO_EVAL_MODE",
    "NO_SUCH_GRADIENT",
    "ONE_RANK",
    "ORDER_OF_NAN",
    "ORDER_OF_REPEATS",
    "ORDER_OF_TIES",
    "OTHER_CONSTANTS",
    "OVERFLOWS_ANYWAY",
    "PILED_UP",
    "SATURATED",
    "SHORT_ROWS",
    "SOME_EMPTY_ROWS",
    "STOCK_HALF_SUM",
    "STORED_ZERO",
    "UNIT_LENGTH",
    "UNKNOWN_LABEL",
    "UNREAD_ARGUMENT",
    "UNREAD_INPUT",
    "Excuse",
    "as_excused",
    "components",
    "excused",
]
