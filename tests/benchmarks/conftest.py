import pytest


@pytest.fixture
def note(benchmark, capsys):
    """Prints figures, and keeps them in the benchmark's `extra_info`."""

    def note(**figures):
        benchmark.extra_info.update(figures)
        with capsys.disabled():
            print("\n" + ", ".join(f"{name} = {value:,.3f}" for name, value in figures.items()))

    return note
