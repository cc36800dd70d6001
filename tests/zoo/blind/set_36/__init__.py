"""100 PyTorch kernels, each with a reference and one example. The labels are model-labelled."""

from collections import namedtuple
from functools import partial

import torch

from . import (
    attention,
    audio,
    graphs,
    llm_serving,
    llm_training,
    optimizers,
    recommendation,
    science,
    vision_heads,
    vision_layers,
)
from .labels_faulty import FAULTY
from .labels_sound import SOUND

Entry = namedtuple("Entry", "name faulty description build")

FIELDS = (
    attention,
    audio,
    graphs,
    llm_serving,
    llm_training,
    optimizers,
    recommendation,
    science,
    vision_heads,
    vision_layers,
)
BUILDERS = {
    name.removeprefix("build_"): builder
    for field in FIELDS
    for name, builder in vars(field).items()
    if name.startswith("build_")
}


def _seeded(builder):
    torch.manual_seed(0)
    return builder()


ENTRIES = [
    Entry(name, name in FAULTY, description, partial(_seeded, BUILDERS[name]))
    for name, description in sorted((FAULTY | SOUND).items())
]
