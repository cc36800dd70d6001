import numpy as np

from harness import Case, normal, uniform, values
from harness.model.dtypes import WIDE_FLOATS
from harness.reference import optimizers as ops

from ._catalogue import cases

MIXED = [(4, 5), (7,), ()]
# More tensors than one launch of a multi-tensor kernel takes, and one that is longer than its chunk.
MANY = [(1 + at % 3,) for at in range(111)]
LONG = [(65536 + 37,)]


def zeros(*shape):
    return values(np.zeros(shape))


def each(draw, shapes, **options):
    return [draw(*shape, **options) for shape in shapes]


def scaling(found_inf):
    return {"grad_scale": values(8.0, "float32"), "found_inf": values(found_inf, "float32")}


def shared(step, fused):
    """`step(shapes, **options)` gives a Case. Rates are large, so that half precision shows the update."""
    return {
        "weight_decay": step(MIXED, weight_decay=0.6),
        "partial_block": step([(1031,), (2, 3)], lr=0.25),
        "maximize": step(MIXED, maximize=True, weight_decay=0.3),
        "aligned": step([(16, 64), (64,)], weight_decay=0.1),
        "many_tensors": step(MANY).only("float32"),
        "past_one_chunk": step(LONG).only("float32"),
        "empty_among_others": step([(3,), (0, 2), (2,)]),
    } | ({"scaled": step(MIXED, **scaling(0.0)), "overflowed": step(MIXED, **scaling(1.0))} if fused else {})


def sgd_step(shapes, **changed):
    flags = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    options = {"weight_decay": 0.0, "momentum": 0.9, "lr": 0.5, "dampening": 0.0} | flags | changed
    state = each(normal, shapes) if options["momentum"] else []
    return Case(each(normal, shapes), each(normal, shapes), state, **options)


def sgd_cases(op, fused):
    return cases(
        op,
        **shared(sgd_step, fused),
        no_momentum=sgd_step(MIXED, momentum=0.0, weight_decay=0.2),
        nesterov=sgd_step(MIXED, nesterov=True, momentum=0.6),
        dampened=sgd_step(MIXED, dampening=0.4),
        # The first step copies the gradient, with no dampening.
        first_step=sgd_step(MIXED, is_first_step=True, dampening=0.4),
    )


def adam_step(shapes, step=3, size=1.0, fresh=False, **changed):
    rates = {"lr": 0.5, "beta1": 0.8, "beta2": 0.7, "weight_decay": 0.0, "eps": 1e-3}
    options = rates | {"amsgrad": False, "maximize": False} | changed
    means = each(zeros, shapes) if fresh else each(normal, shapes, std=size)
    squares = each(zeros, shapes) if fresh else each(uniform, shapes, low=0.2 * size**2, high=2 * size**2)
    # Each parameter has its own count.
    steps = [values(step + at % 2 * (not fresh), "int64") for at in range(len(shapes))]
    peaks = squares if options["amsgrad"] else []
    return Case(each(normal, shapes), each(normal, shapes, std=size), means, squares, peaks, steps, **options)


def adam_cases(op, fused):
    usual = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    return cases(
        op,
        **shared(adam_step, fused),
        amsgrad=adam_step(MIXED, amsgrad=True),
        first_step=adam_step(MIXED, step=1, fresh=True),
        # As large as the root of the second moment, so that its place in the formula matters.
        large_eps=adam_step(MIXED, step=1, eps=1.0),
        usual_rates=adam_step([(16, 64)], step=100, size=1e-2, **usual).only(*WIDE_FLOATS, "bfloat16"),
        late_step=adam_step(MIXED, step=100_000),
    )


fused_sgd_cases = sgd_cases(ops.fused_sgd, fused=True)
foreach_sgd_cases = sgd_cases(ops.foreach_sgd, fused=False)
fused_adam_cases = adam_cases(ops.fused_adam, fused=True)
foreach_adam_cases = adam_cases(ops.foreach_adam, fused=False)
fused_adamw_cases = adam_cases(ops.fused_adamw, fused=True)
foreach_adamw_cases = adam_cases(ops.foreach_adamw, fused=False)
