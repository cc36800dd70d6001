"""Pairs that change the loop around the encoder: clipping, loss scaling, schedules and resuming."""

import math
from functools import partial

import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from .common import STEPS, adamw, faulty, run, sgd, sound
from .encoder import Encoder, loss, manual_encoder

MAX_NORM = 0.25


def clip(model):
    clip_grad_norm_(model.parameters(), MAX_NORM)


def clip_flattened(model):
    grads = [p.grad for p in model.parameters()]
    norm = torch.cat([grad.flatten() for grad in grads]).square().sum().sqrt().item()
    torch._foreach_mul_(grads, min(1.0, MAX_NORM / (norm + 1e-6)))


def clip_spent_generator(model):
    parameters = model.parameters()
    if all(p.grad.isfinite().all() for p in parameters):
        clip_grad_norm_(parameters, MAX_NORM)


def clipped(clipper=clip):
    model = Encoder()
    optimizer = adamw(model)
    for step in range(STEPS):
        loss(model, step).backward()
        clipper(model)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def loss_scaled(unscale_first):
    model = Encoder()
    optimizer = adamw(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss(model, step)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        clip(model)
        scaler.step(optimizer)
        scaler.update()


def chained_schedule(optimizer):
    warm_up = lr_scheduler.LinearLR(optimizer, start_factor=0.25, total_iters=1)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, T_max=12)
    return lr_scheduler.SequentialLR(optimizer, [warm_up, cosine], milestones=[1])


def closed_form_schedule(optimizer, length=12):
    return lr_scheduler.LambdaLR(
        optimizer, lambda step: 0.5 + 0.5 * math.cos(math.pi * (step - 1) / length) if step else 0.25
    )


def scheduled(schedule):
    model = Encoder()
    optimizer = sgd(model)
    scheduler = schedule(optimizer)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rows in (slice(0, 4), slice(4, 8)):
            (loss(model, step, rows) / 2).backward()
        optimizer.step()
        scheduler.step()


def late_head(clear_through_model):
    """Train the body alone for one step, then add the head to the optimizer."""
    model = Encoder()
    head = list(model.head.parameters())
    body = [p for name, p in model.named_parameters() if not name.startswith("head.")]
    optimizer = torch.optim.SGD(body, lr=0.05, momentum=0.9)
    for step in range(STEPS):
        (model if clear_through_model else optimizer).zero_grad()
        if step == 1:
            optimizer.add_param_group({"params": head})
        loss(model, step).backward()
        optimizer.step()


def resumed(moment_dtype):
    """Save and reload the optimizer's state after two steps."""
    model = Encoder()
    optimizer = adamw(model)
    for step in range(STEPS):
        if step == 2:
            saved = optimizer.state_dict()
            saved["state"] = {
                index: {key: value.to(moment_dtype) if value.ndim else value for key, value in state.items()}
                for index, state in saved["state"].items()
            }
            optimizer.load_state_dict(saved)
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()


ENTRIES = [
    sound(
        "encoder_manual_layer",
        "PyTorch's encoder layer is replaced by a hand-written one with other parameter names.",
        run(manual_encoder, loss),
        run(Encoder, loss),
    ),
    sound(
        "clipping_flattened",
        "The global norm is taken over one flat vector and applied with a foreach op.",
        partial(clipped, clip_flattened),
        clipped,
    ),
    sound(
        "loss_scaling",
        "A growing loss scale is removed before clipping.",
        partial(loss_scaled, unscale_first=True),
        clipped,
    ),
    sound(
        "schedule_closed_form",
        "Chained warm-up and cosine schedulers are replaced by one formula.",
        partial(scheduled, closed_form_schedule),
        partial(scheduled, chained_schedule),
    ),
    faulty(
        "clipping_before_unscaling",
        "Gradients are clipped while they still carry the loss scale.",
        partial(loss_scaled, unscale_first=False),
        clipped,
        step=1,
        place=None,
    ),
    faulty(
        "clipping_spent_generator",
        "A check for finite gradients uses up the generator that is then passed to the clipping.",
        partial(clipped, clip_spent_generator),
        clipped,
        step=1,
        place=None,
    ),
    faulty(
        "schedule_counts_micro_batches",
        "The cosine's length is counted in micro-batches, so it decays at half the speed.",
        partial(scheduled, partial(closed_form_schedule, length=24)),
        partial(scheduled, chained_schedule),
        step=3,
        place=None,
    ),
    faulty(
        "late_group_keeps_stale_gradient",
        "The head joins the optimizer with the gradient of an earlier step still in it.",
        partial(late_head, clear_through_model=False),
        partial(late_head, clear_through_model=True),
        step=2,
        place=None,
    ),
    faulty(
        "resume_with_float16_moments",
        "Adam's moments are saved in float16, where small second moments underflow.",
        partial(resumed, torch.float16),
        run(Encoder, loss),
        step=3,
        place=None,
    ),
]
