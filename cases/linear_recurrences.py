import numpy as np

from harness import Case, Invalid, normal, uniform, values, with_value
from harness.reference.linear_recurrences import lfilter, linear_recurrence, ssd_scan

from ._aligned import fast
from ._catalogue import cases


def steps(*shape, low=0.2, high=0.95):
    return uniform(*shape, low=low, high=high), normal(*shape)


linear_recurrence_cases = cases(
    linear_recurrence,
    from_a_state=Case(*steps(2, 7, 3), normal(2, 3)),
    partial_block=Case(*steps(1, 67, 2, low=0.9, high=1)),
    resets=Case(with_value(steps(2, 6, 3)[0], 0, np.s_[:, 3]), normal(2, 6, 3), normal(2, 3)),
    negative_decays=Case(*steps(2, 6, 3, low=-0.9)),
    # The product of the decays underflows, so a kernel must not divide by it.
    fast_decay=Case(*steps(1, 40, 2, low=1e-3, high=1e-2)),
    one_step=Case(*steps(3, 1, 4), normal(3, 4)),
    aligned=fast(*steps(1, 32, 64)),
    lengths_differ=Invalid(uniform(2, 4, 3), normal(2, 5, 3)),
)


def ssd(batch, length, heads, width, groups, size, rate=1.0):
    dt, A = uniform(batch, length, heads, low=0.1, high=0.8), uniform(heads, low=-rate, high=-rate / 4)
    return normal(batch, length, heads, width), dt, A, *[normal(batch, length, groups, size)] * 2


ssd_scan_cases = cases(
    ssd_scan,
    everything=Case(*ssd(2, 5, 4, 3, 2, 2), normal(4), normal(2, 4, 3, 2)),
    partial_block=Case(*ssd(1, 67, 2, 2, 1, 3, rate=0.1)),
    group_for_each_head=Case(*ssd(2, 4, 3, 2, 3, 4), normal(3)),
    fast_decay=Case(*ssd(1, 20, 2, 2, 1, 3, rate=60)),
    one_step=Case(*ssd(2, 1, 2, 3, 1, 4), None, normal(2, 2, 3, 4)),
    head_64=fast(*ssd(1, 16, 2, 64, 1, 16), normal(2)),
    head_128=fast(*ssd(1, 8, 1, 128, 1, 16)),
    uneven_groups=Invalid(*ssd(1, 3, 3, 2, 2, 2)),
)


def is_stable(x, a, b):
    """Finding the poles takes cubic time, so a filter of thousands of taps is left out."""
    return (
        0 < a.size < 300 and np.isfinite(a).all() and a[0] != 0 and (abs(np.roots(a.astype(float))) < 1).all()
    )


def feedback(taps):
    return with_value(uniform(taps, low=-1 / taps, high=1 / taps), 1.25, 0)


FILTERS = {
    "biquad": Case(normal(2, 3, 12), feedback(3), normal(3)),
    "partial_block": Case(normal(67), feedback(5), normal(5)),
    "resonant": Case(normal(2, 24), values([1, -1.2, 0.7]), normal(3)),
    "shorter_than_the_filter": Case(normal(3, 2), feedback(4), normal(4)),
    "gain": Case(normal(2, 5), values([-2]), normal(1)),
}
lfilter_cases = cases(lfilter, **{name: case.assuming(is_stable) for name, case in FILTERS.items()})
