import pytest

from harness.suite.progress import pace


@pytest.mark.parametrize(
    ("done", "resumed", "seconds", "line"),
    [
        (600, 0, 20, "600 of 3,000 after 20 s, about 80 s left"),
        (1100, 1000, 120, "1,100 of 3,000 after 2 min, about 38 min left"),
        (10, 0, 30, "10 of 3,000 after 30 s, about 2.5 h left"),
        (1000, 1000, 10, "1,000 of 3,000 after 10 s"),
    ],
)
def test_the_time_left_goes_by_the_items_that_ran(done, resumed, seconds, line):
    assert pace(done, resumed, 3000, seconds) == line
