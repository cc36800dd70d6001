"""Steps of the Adam family. Each updates its parameters and state in place; `step` counts from one."""

import math

import torch

from .entry import FAULTY, SOUND, optimizer


@torch.no_grad()
def adamw(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay):
    exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * grad)
    exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * grad**2)
    mean, square = exp_avg / (1 - beta1**step), exp_avg_sq / (1 - beta2**step)
    param.copy_(param - lr * weight_decay * param - lr * mean / (square.sqrt() + eps))


def update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2):
    exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)


@torch.no_grad()
def adamw_folded(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay):
    update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2)
    root = math.sqrt(1 - beta2**step)
    param.mul_(1 - lr * weight_decay)
    param.addcdiv_(exp_avg, exp_avg_sq.sqrt().add_(eps * root), value=-lr * root / (1 - beta1**step))


@torch.no_grad()
def adamw_step_size(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay):
    update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2)
    step_size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    param.mul_(1 - lr * weight_decay).addcdiv_(exp_avg, exp_avg_sq.sqrt().add_(eps), value=-step_size)


@torch.no_grad()
def adamw_blocked(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay):
    flat = [tensor.view(-1) for tensor in (param, grad, exp_avg, exp_avg_sq)]
    for block in range(max(1, param.numel() // 1024)):
        p, g, m, v = (tensor[block * 1024 : (block + 1) * 1024] for tensor in flat)
        update_moments(g, m, v, beta1, beta2)
        denominator = (v / (1 - beta2**step)).sqrt_().add_(eps)
        p.mul_(1 - lr * weight_decay).addcdiv_(m, denominator, value=-lr / (1 - beta1**step))


def adamw_list(params, grads, exp_avgs, exp_avg_sqs, step, **hyperparameters):
    for tensors in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        adamw(*tensors, step, **hyperparameters)


@torch.no_grad()
def adamw_foreach(params, grads, exp_avgs, exp_avg_sqs, step, *, lr, beta1, beta2, eps, weight_decay):
    if not params:
        return
    torch._foreach_lerp_(exp_avgs, grads, 1 - beta1)
    torch._foreach_mul_(exp_avg_sqs, beta2)
    torch._foreach_addcmul_(exp_avg_sqs, grads, grads, 1 - beta2)
    denominators = torch._foreach_sqrt(exp_avg_sqs)
    torch._foreach_div_(denominators, math.sqrt(1 - beta2**step))
    torch._foreach_add_(denominators, eps)
    torch._foreach_mul_(params, 1 - lr * weight_decay)
    torch._foreach_addcdiv_(params, exp_avgs, denominators, -lr / (1 - beta1**step))


@torch.no_grad()
def amsgrad(param, grad, exp_avg, exp_avg_sq, max_sq, step, *, lr, beta1, beta2, eps):
    exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * grad)
    exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * grad**2)
    max_sq.copy_(torch.maximum(max_sq, exp_avg_sq))
    param -= lr * exp_avg / (1 - beta1**step) / ((max_sq / (1 - beta2**step)).sqrt() + eps)


@torch.no_grad()
def amsgrad_inplace(param, grad, exp_avg, exp_avg_sq, max_sq, step, *, lr, beta1, beta2, eps):
    update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2)
    denominator = max_sq.clamp_(min=exp_avg_sq).sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
    param.addcdiv_(exp_avg, denominator, value=-lr / (1 - beta1**step))


@torch.no_grad()
def amsgrad_fused(param, grad, exp_avg, exp_avg_sq, max_sq, step, *, lr, beta1, beta2, eps):
    update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2)
    torch.maximum(max_sq, exp_avg_sq, out=max_sq)
    denominator = exp_avg_sq.sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
    param.addcdiv_(exp_avg, denominator, value=-lr / (1 - beta1**step))


@torch.no_grad()
def lamb(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay):
    exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * grad)
    exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * grad**2)
    update = exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + eps)
    update = update + weight_decay * param
    trust = param.norm() / update.norm() if param.norm() > 0 and update.norm() > 0 else 1
    param -= lr * trust * update


def lamb_update(param, exp_avg, exp_avg_sq, step, beta1, beta2, eps, weight_decay):
    denominator = exp_avg_sq.div(1 - beta2**step).sqrt_().add_(eps)
    return exp_avg.div(1 - beta1**step).div_(denominator).add_(param, alpha=weight_decay)


@torch.no_grad()
def lamb_branchless(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay):
    update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2)
    update = lamb_update(param, exp_avg, exp_avg_sq, step, beta1, beta2, eps, weight_decay)
    param_norm, update_norm = param.norm(), update.norm()
    trust = torch.where((param_norm > 0) & (update_norm > 0), param_norm / update_norm, 1)
    param.addcmul_(update, trust, value=-lr)


@torch.no_grad()
def lamb_fused(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps, weight_decay):
    update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2)
    update = lamb_update(param, exp_avg, exp_avg_sq, step, beta1, beta2, eps, weight_decay)
    update_norm = update.norm()
    param.addcmul_(update, torch.where(update_norm > 0, param.norm() / update_norm, 1), value=-lr)


@torch.no_grad()
def radam(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps):
    exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * grad)
    exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * grad**2)
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / (1 - beta2**step)
    update = exp_avg / (1 - beta1**step)
    if rho > 5:
        rectifier = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        update = update * rectifier * math.sqrt(1 - beta2**step) / (exp_avg_sq.sqrt() + eps)
    param -= lr * update


@torch.no_grad()
def radam_fused(param, grad, exp_avg, exp_avg_sq, step, *, lr, beta1, beta2, eps):
    update_moments(grad, exp_avg, exp_avg_sq, beta1, beta2)
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / (1 - beta2**step)
    step_size = lr / (1 - beta1**step)
    if rho > 5:
        step_size *= math.sqrt((rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho)
        param.addcdiv_(exp_avg, exp_avg_sq.sqrt().add_(eps), value=-step_size)
    else:
        param.add_(exp_avg, alpha=-step_size)


def first_step(states, **extra):
    def example():
        tensors = [torch.randn(8, 16), torch.randn(8, 16)] + [torch.zeros(8, 16) for _ in range(states)]
        return (*tensors, 1), {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, **extra}

    return example


def tensor_lists():
    makers = torch.randn, torch.randn, torch.zeros, torch.zeros
    lists = [[make(8, 16), make(8)] for make in makers]
    return (*lists, 1), {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}


with_decay = first_step(2, weight_decay=0.01)

ENTRIES = [
    optimizer(
        "adamw_folded",
        SOUND,
        adamw_folded,
        adamw,
        with_decay,
        "AdamW with the bias corrections folded into the step size and epsilon.",
    ),
    optimizer(
        "adamw_step_size",
        FAULTY,
        adamw_step_size,
        adamw,
        with_decay,
        "Epsilon is added before the bias correction, which shrinks the steps for small gradients.",
    ),
    optimizer(
        "adamw_blocked",
        FAULTY,
        adamw_blocked,
        adamw,
        with_decay,
        "The last partial block of a tensor with more than 1024 elements is never updated.",
    ),
    optimizer(
        "adamw_foreach",
        SOUND,
        adamw_foreach,
        adamw_list,
        tensor_lists,
        "AdamW over lists of tensors with foreach operations.",
    ),
    optimizer(
        "amsgrad_inplace", SOUND, amsgrad_inplace, amsgrad, first_step(3), "AMSGrad with in-place operations."
    ),
    optimizer(
        "amsgrad_fused",
        FAULTY,
        amsgrad_fused,
        amsgrad,
        first_step(3),
        "The running maximum is kept, but the step divides by the current second moment.",
    ),
    optimizer(
        "lamb_branchless",
        SOUND,
        lamb_branchless,
        lamb,
        with_decay,
        "LAMB that selects its trust ratio without a branch.",
    ),
    optimizer(
        "lamb_fused",
        FAULTY,
        lamb_fused,
        lamb,
        with_decay,
        "A parameter that starts at zero gets a trust ratio of zero and never moves.",
    ),
    optimizer(
        "radam_fused",
        FAULTY,
        radam_fused,
        radam,
        first_step(2),
        "The rectified branch, taken from the sixth step, lacks the second bias correction.",
    ),
]
