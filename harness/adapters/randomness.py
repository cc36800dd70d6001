"""The global random state: starting each call from the same one, and leaving it as it was found."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from harness.backends.torch_devices import seed_generators


class RandomState:
    """That of the global generators, as it is now."""

    def __init__(self, *devices: str) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        with_one = filter(_has_generator, devices)
        self._own = {device: torch.get_device_module(device).get_rng_state(device) for device in with_one}

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._own.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def random_state_kept(devices: Sequence[str]) -> Iterator[None]:
    state = RandomState(*devices)
    try:
        yield
    finally:
        state.restore()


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
