"""Expecting a failure. `Unproved` is a VerificationError too, and must not stand in for one."""

import pytest

import harness


def raises_failure(match=None):
    return pytest.raises(
        harness.VerificationError, match=match, check=lambda error: not isinstance(error, harness.Unproved)
    )
