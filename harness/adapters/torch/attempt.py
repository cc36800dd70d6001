"""One attempt at judging a torch function. What it shows may call for another, with other switches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.model.call import Call
from harness.model.settings import Settings


@dataclass(frozen=True, eq=False)
class Attempt:
    fn: Any
    call: Call
    # A function, a module, a catalogue op or None.
    reference: Any
    settings: Settings
    assume: Callable[[Call], bool] | None = None
    deadline: float = math.inf
    # Whether `call.wrt` is every floating input, because the caller marked none.
    wrt_is_default: bool = False
    # Whether a random reference is compared only in distribution, even if the two sides draw alike.
    draws_apart: bool = False
    # Whether the reference is given the function's constants too, and not only its weights.
    share_constants: bool = False
    # Whether both sides are put in training mode.
    training: bool = False
    # Variants on which either side changes more arguments or buffers than on the example.
    writing: Sequence[Call] = ()
