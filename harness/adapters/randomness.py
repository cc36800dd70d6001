"""The global random state: starting each call from the same one, and leaving it as it was found."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from harness.backends.torch_devices import seed_generators


@contextmanager
def random_state_kept(devices: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([]))
        for device in filter(_has_generator, devices):
            stack.enter_context(torch.random.fork_rng([device], device_type=torch.device(device).type))
        yield


def _has_generator(device: str) -> bool:
    return device != "cpu" and hasattr(torch.get_device_module(device), "get_rng_state")


def generator_states(device: str, generators: Sequence[torch.Generator] = ()) -> list[Any]:
    states = [torch.get_rng_state(), *(generator.get_state() for generator in generators)]
    if _has_generator(device):
        states.append(torch.get_device_module(device).get_rng_state(device))
    _, keys, *position = np.random.get_state()
    torch_states = (state.numpy().tobytes() for state in states)
    return [*torch_states, np.asarray(keys).tobytes(), position, random.getstate()]


class Seeds:
    """Makes a random function draw the same numbers on every call."""

    def __init__(
        self, seed: int, device: str, generators: Sequence[torch.Generator], backward_offset: int = 1
    ) -> None:
        # Not the small seeds that the example itself was probably drawn with.
        self._seed = (2 * seed + 987_654) % 2**31
        self._device = device
        self.generators, self._backward_offset = generators, backward_offset

    def reset(self, backward: bool) -> None:
        """A backward gets another seed, so that drawing afresh does not give it the forward's numbers."""
        seed = self._seed + backward * self._backward_offset
        seed_generators(seed, self._device)
        np.random.seed(seed)
        random.seed(seed)
        for generator in self.generators:
            generator.manual_seed(seed)
