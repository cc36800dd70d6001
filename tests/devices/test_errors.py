"""The words in which a device says that it lacks a dtype."""

import pytest

from harness.backends.torch import TorchBackend


@pytest.mark.parametrize(
    ("message", "unsupported"),
    [
        (
            "Trying to convert Float8_e5m2 to the MPS backend but it does not have support for that dtype.",
            True,
        ),
        ("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.", True),
        ("Placeholder storage has not been allocated on MPS device!", False),
    ],
)
def test_a_dtype_that_mps_lacks_is_unsupported(message, unsupported):
    assert TorchBackend().is_unsupported(TypeError(message)) is unsupported
