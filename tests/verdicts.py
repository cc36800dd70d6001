"""Expecting a verdict."""

from unittest import mock

import pytest

import harness


def raises_failure(match=None):
    """`Unproved` is a VerificationError too, and must not stand in for a failure."""
    return pytest.raises(
        harness.VerificationError, match=match, check=lambda error: not isinstance(error, harness.Unproved)
    )


def unexplained():
    """Diagnosing and shrinking take most of a failure's time, and change no verdict."""
    return mock.patch("harness.adapters.torch.torch_check.explain", lambda *_, **__: None)
