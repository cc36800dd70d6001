"""A blind set of modules and optimizer steps. The labels are model-labelled."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from . import layer_labels, module_labels, step_labels
from .examples import EXAMPLES


class Entry(NamedTuple):
    name: str
    faulty: bool
    description: str
    build: Callable


def build(fn, reference):
    torch.manual_seed(37)
    sizes, example = EXAMPLES[reference]
    if sizes is not None:
        fn, reference = fn(*sizes), reference(*sizes)
        fn.load_state_dict(reference.state_dict())
    return fn, reference, example(), {}


ENTRIES = [
    Entry(fn.__name__, faulty, description, partial(build, fn, reference))
    for fn, reference, faulty, description in layer_labels.LABELS + module_labels.LABELS + step_labels.LABELS
]
ENTRIES.sort(key=lambda entry: entry.name.lower())
