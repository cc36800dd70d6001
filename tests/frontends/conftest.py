import pytest
import torch


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(4, 8)


@pytest.fixture(autouse=True)
def _verdicts_only(request):
    """Shrinking takes most of a failure's time, and only a test that saves one needs it."""
    if "tmp_path" not in request.fixturenames:
        request.getfixturevalue("verdicts_only")
