import itertools

import numpy as np

from harness import Case, Input, Invalid, constant, normal, uniform, values
from harness.reference.grids import affine_grid, grid_sample

from ._catalogue import cases


def points(batch: int, output: tuple[int, ...], image: tuple[int, ...], aligned: bool, beyond: int) -> Input:
    """A grid that reaches `beyond` pixels outside the image, clear of its pixels' centres and edges.

    Interpolation has a kink on a centre and nearest sampling a jump on an edge, where rounding would decide.
    """
    sizes, shape = np.array(image[::-1]), (batch, *output, len(image))

    def draw(rng: np.random.Generator, _: object) -> np.ndarray:
        inside = rng.integers(0, sizes, shape)
        anywhere = rng.integers(-beyond, sizes + beyond, shape)
        offsets = rng.uniform(0.15, 0.35, shape) * rng.choice([-1, 1], shape)
        pixels = np.where(rng.random(shape) < 0.5, inside, anywhere) + offsets
        return (2 * pixels + 1 - sizes) / np.maximum(sizes - aligned, 1)

    return Input(draw)


def sampled(
    shape: tuple[int, ...],
    output: tuple[int, ...],
    beyond: int = 2,
    align_corners: bool = False,
    **options: str,
) -> Case:
    grid = points(shape[0], output, shape[2:], align_corners, beyond)
    return Case(normal(*shape), grid, align_corners=align_corners, **options)


def every_option(shape: tuple[int, ...], output: tuple[int, ...], *modes: str) -> dict[str, Case]:
    crossed = itertools.product(modes, ("zeros", "border", "reflection"), (False, True))
    return {
        f"{mode}_{padding}{'_aligned' * aligned}_{len(output)}d": sampled(
            shape, output, mode=mode, padding_mode=padding, align_corners=aligned
        )
        for mode, padding, aligned in crossed
    }


IMAGE, VOLUME = (2, 2, 4, 5), (2, 2, 3, 4, 5)

grid_sample_cases = cases(
    grid_sample,
    defaults=Case(normal(*IMAGE), points(2, (3, 6), IMAGE[2:], aligned=False, beyond=1)),
    reflected_many_times=sampled(
        (1, 2, 2, 3), (4, 6), beyond=8, padding_mode="reflection", align_corners=True
    ),
    partial_block=sampled((1, 1, 6, 7), (1, 1031), padding_mode="border"),
    **every_option(IMAGE, (3, 6), "bilinear", "nearest", "bicubic"),
    **every_option(VOLUME, (2, 3, 4), "bilinear", "nearest"),
    on_pixel_centres=Case(
        normal(1, 2, 3, 5), values([[[[0, 0], [-0.5, 0.25], [1, -1]]]]), align_corners=True
    ),
    single_row=sampled((1, 2, 1, 4), (2, 5), padding_mode="reflection", align_corners=True),
    fixed_grid=Case(normal(*IMAGE), constant(uniform(2, 3, 3, 2, low=-1)), align_corners=False),
    empty_batch=sampled((0, 2, 4, 5), (3, 3)),
    batch_mismatch=Invalid(normal(*IMAGE), normal(3, 2, 2, 2), align_corners=False),
    three_coordinates_for_an_image=Invalid(normal(*IMAGE), normal(2, 2, 2, 3), align_corners=False),
    unknown_padding=Invalid(normal(*IMAGE), normal(2, 2, 2, 2), padding_mode="wrap", align_corners=False),
)

affine_grid_cases = cases(
    affine_grid,
    image=Case(normal(2, 2, 3), size=(2, 3, 4, 5)),
    volume_aligned=Case(normal(2, 3, 4), size=(2, 1, 2, 3, 4), align_corners=True),
    partial_block=Case(normal(1, 2, 3), size=(1, 1, 2, 1031), align_corners=False),
    square_aligned=Case(normal(3, 2, 3), size=(3, 1, 4, 4), align_corners=True),
    volume=Case(normal(1, 3, 4), size=(1, 2, 4, 3, 2), align_corners=False),
    single_row=Case(normal(2, 2, 3), size=(2, 1, 1, 5), align_corners=False),
    matrix_for_a_volume=Invalid(normal(2, 3, 4), size=(2, 1, 4, 4), align_corners=False),
    empty_image=Invalid(normal(2, 2, 3), size=(2, 1, 0, 4), align_corners=False),
)
