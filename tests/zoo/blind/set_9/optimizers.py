"""Entries for the optimizer steps, whose examples are all the first step of a run."""

import torch

from . import classic_steps as classic
from . import training_steps as training
from .entry import steps


def first_step(states, *, shapes=((8, 16), (8,)), grad_scale=1.0, **kwargs):
    """Return an example maker for parameters, gradients and `states` lists of zeros."""

    def example():
        params = [0.2 * torch.randn(shape) for shape in shapes]
        grads = [grad_scale * torch.randn(shape) for shape in shapes]
        zeros = [[torch.zeros(shape) for shape in shapes] for _ in range(states)]
        return (params, grads, *zeros), dict(kwargs)

    return example


def mixed_precision():
    (params, grads, velocities), kwargs = first_step(1, lr=1e-2)()
    params, grads = [p.bfloat16() for p in params], [g.bfloat16() for g in grads]
    return (params, grads, [p.float() for p in params], velocities), kwargs


def counted():
    args, kwargs = first_step(2, lr=1e-2)()
    return (*args, [torch.tensor(0) for _ in args[0]]), kwargs


ENTRIES = [
    *steps(
        classic.adamw,
        first_step(2, step=1, lr=1e-2, eps=1e-8, weight_decay=0.01),
        faulty=(
            "folded_adamw",
            classic.folded_adamw,
            "Epsilon is added before the bias correction, which shrinks early steps for small gradients.",
        ),
        sound=(
            "foreach_adamw",
            classic.foreach_adamw,
            "The bias corrections are folded into the step size and epsilon.",
        ),
    ),
    *steps(
        classic.amsgrad,
        first_step(3, step=1, lr=1e-2),
        faulty=(
            "lean_amsgrad",
            classic.lean_amsgrad,
            "The maximum covers only the last two second moments, not the whole run.",
        ),
        sound=("foreach_amsgrad", classic.foreach_amsgrad, "AMSGrad is written with multi-tensor ops."),
    ),
    *steps(
        classic.sgd,
        first_step(1, lr=0.1, momentum=0.9, weight_decay=0.01, maximize=False),
        faulty=("foreach_sgd", classic.foreach_sgd, "Maximising also negates the weight decay."),
        sound=("flat_sgd", classic.flat_sgd, "Nesterov momentum runs once on flattened buffers."),
    ),
    *steps(
        classic.lamb,
        first_step(2, step=1, lr=1e-2),
        faulty=(
            "clamped_lamb",
            classic.clamped_lamb,
            "A parameter that starts at zero gets a zero trust ratio and never moves.",
        ),
        sound=(
            "branchless_lamb",
            classic.branchless_lamb,
            "The trust ratio uses multi-tensor norms and a select.",
        ),
    ),
    *steps(
        classic.clipped_adagrad,
        first_step(1, grad_scale=0.05, lr=0.1, max_norm=1.0),
        faulty=(
            "one_pass_adagrad",
            classic.one_pass_adagrad,
            "Each gradient is clipped by its own norm rather than the global norm.",
        ),
        sound=(
            "two_level_adagrad",
            classic.two_level_adagrad,
            "The global norm is the norm of the tensors' norms.",
        ),
    ),
    *steps(
        classic.radam,
        first_step(2, step=1, lr=1e-2),
        faulty=(
            "scalar_radam",
            classic.scalar_radam,
            "The rectified branch, taken from step six, omits the second moment's bias correction.",
        ),
        sound=(
            "foreach_radam",
            classic.foreach_radam,
            "All of RAdam's scalar factors are folded into one step size.",
        ),
    ),
    *steps(
        training.master_sgd,
        mixed_precision,
        faulty=(
            "upcast_master_sgd",
            training.upcast_master_sgd,
            "The update starts from the bfloat16 parameters, so the master weights lose small updates.",
        ),
        sound=(
            "fused_master_sgd",
            training.fused_master_sgd,
            "The velocity, master weight and bfloat16 copy are updated in one pass.",
        ),
    ),
    *steps(
        training.scaled_rmsprop,
        first_step(1, grad_scale=128.0, loss_scale=1024.0, lr=1e-2),
        faulty=(
            "per_tensor_rmsprop",
            training.per_tensor_rmsprop,
            "An overflow skips only the tensor that overflowed, not the whole step.",
        ),
        sound=(
            "sync_free_rmsprop",
            training.sync_free_rmsprop,
            "An overflow skips the step through a select rather than a branch.",
        ),
    ),
    *steps(
        training.counted_adam,
        counted,
        faulty=(
            "grouped_adam",
            training.grouped_adam,
            "Every parameter uses the first one's step count, which is wrong for one unfrozen later.",
        ),
        sound=(
            "capturable_adam",
            training.capturable_adam,
            "The bias corrections are computed from the step counts as tensors.",
        ),
    ),
    *steps(
        training.muon,
        first_step(1, shapes=((8, 16), (8, 8)), lr=0.02),
        faulty=(
            "transposing_muon",
            training.transposing_muon,
            "The aspect-ratio gain is read after transposing, so tall matrices lose it.",
        ),
        sound=(
            "small_gram_muon",
            training.small_gram_muon,
            "Tall matrices are transposed so that the iteration uses the smaller Gram matrix.",
        ),
    ),
]
