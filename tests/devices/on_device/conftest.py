"""These tests run on the stand-in device, or on the one that HARNESS_TEST_DEVICE names."""

import os

import pytest

DEVICE = os.environ.get("HARNESS_TEST_DEVICE", "toy:0")
if STAND_IN := DEVICE.startswith("toy"):
    from tests.devices import toy as stand_in


@pytest.fixture(autouse=True)
def device():
    if STAND_IN:
        stand_in.reset()
    return DEVICE


@pytest.fixture
def toy():
    """For a test that counts bytes, or kills the device."""
    if not STAND_IN:
        pytest.skip("only the stand-in device can do this")
    return stand_in
