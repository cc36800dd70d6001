import pytest


@pytest.fixture(autouse=True)
def _verdicts_only(verdicts_only):
    pass
