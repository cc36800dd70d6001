from harness import Case, Invalid, normal
from harness.reference.resampling import interpolate

from ._catalogue import cases

line, image, volume = normal(2, 3, 7), normal(2, 2, 5, 7), normal(1, 2, 3, 4, 5)
wide = normal(1, 2, 9, 13)

interpolate_cases = cases(
    interpolate,
    bilinear_up_and_down=Case(image, size=(8, 4), mode="bilinear"),
    nearest_up_and_down=Case(image, size=(8, 4)),
    bicubic_aligned=Case(image, size=(7, 5), mode="bicubic", align_corners=True),
    nearest_doubled=Case(image, scale_factor=2),
    nearest_fractional_factor=Case(line, scale_factor=1.6),
    nearest_factor_keeps_size=Case(normal(1, 1, 3), scale_factor=1.25),
    nearest_recomputed=Case(volume, scale_factor=(1.6, 0.8, 1.6), recompute_scale_factor=True),
    nearest_exact=Case(volume, size=(5, 3, 7), mode="nearest-exact"),
    nearest_exact_factor=Case(image, scale_factor=(1.6, 0.8), mode="nearest-exact"),
    linear_aligned=Case(line, size=10, mode="linear", align_corners=True),
    linear_fractional_factor=Case(line, scale_factor=1.7, mode="linear"),
    # Kernels compute positions in float32, which is exact along a long axis only for a factor like this.
    linear_partial_block=Case(normal(1, 1, 1031), scale_factor=2, mode="linear"),
    bilinear_aligned_factor=Case(image, scale_factor=(1.7, 0.6), mode="bilinear", align_corners=True),
    bilinear_recomputed=Case(image, scale_factor=(1.7, 0.6), mode="bilinear", recompute_scale_factor=True),
    bilinear_aligned_to_one_pixel=Case(image, size=(1, 3), mode="bilinear", align_corners=True),
    bilinear_from_one_pixel=Case(normal(2, 2, 1, 1), size=3, mode="bilinear"),
    bilinear_many_channels=Case(normal(1, 19, 2, 3), size=(3, 4), mode="bilinear"),
    bilinear_antialiased=Case(wide, size=(4, 5), mode="bilinear", antialias=True),
    bilinear_antialiased_aligned=Case(
        image, size=(7, 9), mode="bilinear", align_corners=True, antialias=True
    ),
    bicubic_factor=Case(image, scale_factor=(1.7, 0.6), mode="bicubic"),
    bicubic_antialiased=Case(wide, scale_factor=(1.5, 0.4), mode="bicubic", antialias=True),
    trilinear=Case(volume, scale_factor=(1.5, 0.6, 2), mode="trilinear"),
    trilinear_aligned=Case(volume, size=(4, 3, 5), mode="trilinear", align_corners=True),
    area=Case(wide, size=(4, 5), mode="area"),
    area_factor=Case(volume, scale_factor=(1.5, 0.6, 0.7), mode="area"),
    empty_batch=Case(normal(0, 2, 3, 3), size=5, mode="bilinear"),
    size_and_factor=Invalid(image, size=4, scale_factor=2),
    nearest_aligned=Invalid(image, size=4, align_corners=True),
    antialiased_line=Invalid(line, size=4, mode="linear", antialias=True),
    empty_output=Invalid(image, scale_factor=0.1),
)
