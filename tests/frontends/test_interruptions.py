"""A check that a signal handler interrupts."""

import gc
import signal
import sys
from types import GeneratorType

import pytest
import torch

from harness import torch_private
from tests.frontends.checking import passes


@pytest.fixture
def handler():
    def time_out(*_):
        raise TimeoutError("the caller's own")

    before = signal.signal(signal.SIGUSR1, time_out)
    yield time_out
    signal.signal(signal.SIGUSR1, before)


def global_state():
    return (
        torch.get_default_dtype(),
        torch.finfo,
        torch.is_grad_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch_private.dispatch_stack_length(),
        signal.getsignal(signal.SIGUSR1),
    )


def open_contexts():
    young = (each for age in (0, 1) for each in gc.get_objects(age) if type(each) is GeneratorType)
    return {each.gi_code for each in young if each.gi_suspended and each.__name__ == "session"}


def test_the_handlers_exception_is_not_taken_for_the_kernels(x, handler):
    def fn(x):
        if not x.is_contiguous():
            signal.raise_signal(signal.SIGUSR1)
        return x.sin()

    with pytest.raises(TimeoutError, match="the caller's own"):
        passes(fn, x, reference=torch.sin, skip=[])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_no_state_outlives_an_interruption_as_any_context_is_entered_or_left(x, handler):
    module = torch.nn.Linear(8, 2)
    before, weight, left = global_state(), module.weight, [0]

    def interrupt(frame, event, _):
        at_a_context = event in ("call", "return") and frame.f_code.co_name in ("__enter__", "__exit__")
        if at_a_context and signal.getsignal(signal.SIGUSR1) is not handler:
            left[0] -= 1
            if left[0] == 0:
                signal.raise_signal(signal.SIGUSR1)

    already_open = open_contexts()
    for count in range(1, 400, 2):
        left[0] = count
        sys.setprofile(interrupt)
        try:
            passes(module, x)
        except TimeoutError:
            assert global_state() == before and module.weight is weight, count
            assert not open_contexts() - already_open, count
        else:
            assert left[0] > 0
        finally:
            sys.setprofile(None)
    passes(module, x)
