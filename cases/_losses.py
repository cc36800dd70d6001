"""Cases that every elementwise loss has."""

from harness import Case, Input, Invalid, constant, uniform


def reduction_cases(prediction, target, *more) -> dict[str, Case]:
    """Each argument draws one of the loss's tensors, given a shape. Only the first takes a gradient."""

    def tensors(*shape):
        return prediction(*shape), *(constant(draw(*shape)) for draw in (target, *more))

    return {
        "mean": Case(*tensors(4, 5)),
        "unreduced": Case(*tensors(2, 3, 4), reduction="none"),
        "partial_block": Case(*tensors(1031), reduction="sum"),
        "long_mean": Case(*tensors(3, 1031)),
        "zero_dim": Case(*tensors()),
        "empty": Case(*tensors(0, 3), reduction="sum"),
        "unknown_reduction": Invalid(*tensors(4), reduction="median"),
    }


def bits(*shape: int) -> Input:
    return uniform(*shape).map(lambda array: array > 0.5)


def signs(*shape: int) -> Input:
    return constant(bits(*shape).map(lambda array: 2.0 * array - 1))
