from harness import Case, Invalid, constant, normal, values
from harness.reference.image_filters import correlation, upfirdn2d

from ._aligned import fast
from ._catalogue import cases

BLUR = constant(values([[a * b / 64 for a in (1, 3, 3, 1)] for b in (1, 3, 3, 1)]))

upfirdn2d_cases = cases(
    upfirdn2d,
    up=Case(normal(2, 2, 3, 4), normal(4, 3), up=2, padding=(2, 1)),
    down=Case(normal(1, 3, 7, 6), normal(3, 4), down=2, padding=(1, 1)),
    partial_block=Case(normal(1, 1, 3, 131), normal(2, 3)),
    up_and_down=Case(normal(1, 2, 4, 5), normal(3, 3), up=3, down=2, padding=(0, 2)),
    cropped=Case(normal(1, 2, 6, 7), normal(2, 2), padding=(-1, -2)),
    aligned=fast(normal(1, 2, 16, 16), BLUR, up=2, padding=(2, 1)),
    kernel_too_large=Invalid(normal(1, 1, 3, 3), BLUR),
)


def frames(*shape):
    return normal(*shape), normal(*shape)


correlation_cases = cases(
    correlation,
    neighbours=Case(*frames(2, 3, 4, 5), max_displacement=1),
    past_the_image=Case(*frames(1, 2, 2, 3), max_displacement=3),
    partial_block=Case(*frames(1, 131, 2, 3), max_displacement=1),
    no_displacement=Case(*frames(2, 4, 3, 3), max_displacement=0),
    aligned=fast(*frames(1, 32, 8, 8), max_displacement=4),
    channels_differ=Invalid(normal(1, 2, 3, 3), normal(1, 3, 3, 3), max_displacement=1),
)
