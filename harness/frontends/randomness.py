"""Leaving the global random state as it was found."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def random_state_kept(devices: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device != "cpu" and hasattr(module := torch.get_device_module(device), "get_rng_state"):
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
