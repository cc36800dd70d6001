"""In-place optimizer steps and multi-tensor kernels. Most return nothing: the result is their state."""

import math

import torch

from .common import faulty, sound


def tensor_list(count):
    return [torch.randn(2 + i % 3, 3 + i % 5) for i in range(count)]


def adamw(param, grad, mean, square, step, lr=1e-2, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1):
    step += 1
    mean.copy_(betas[0] * mean + (1 - betas[0]) * grad)
    square.copy_(betas[1] * square + (1 - betas[1]) * grad**2)
    update = mean / (1 - betas[0] ** int(step)) / ((square / (1 - betas[1] ** int(step))).sqrt() + eps)
    param.copy_(param - lr * (update + weight_decay * param))


def fresh_adam_state():
    return torch.randn(9, 14), torch.randn(9, 14), torch.zeros(9, 14), torch.zeros(9, 14), torch.tensor(0)


@sound("Folds both bias corrections into the step size and rescales eps to match.")
def adamw_folded_corrections():
    def fn(param, grad, mean, square, step, lr=1e-2, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1):
        t = int(step.add_(1))
        root = math.sqrt(1 - betas[1] ** t)
        mean.lerp_(grad, 1 - betas[0])
        square.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
        param.mul_(1 - lr * weight_decay)
        param.addcdiv_(mean, square.sqrt().add_(eps * root), value=-lr * root / (1 - betas[0] ** t))

    return fn, adamw, fresh_adam_state(), {"lr": 1e-2}


@faulty("The second moment decays with beta1, which a first step from zero state cannot show.")
def adamw_second_moment_decays_with_beta1():
    def fn(param, grad, mean, square, step, lr=1e-2, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1):
        t = int(step.add_(1))
        root = math.sqrt(1 - betas[1] ** t)
        mean.lerp_(grad, 1 - betas[0])
        square.mul_(betas[0]).addcmul_(grad, grad, value=1 - betas[1])
        param.mul_(1 - lr * weight_decay)
        param.addcdiv_(mean, square.sqrt().add_(eps * root), value=-lr * root / (1 - betas[0] ** t))

    return fn, adamw, fresh_adam_state(), {"lr": 1e-2}


def amsgrad(param, grad, state, lr):
    state["mean"].copy_(0.9 * state["mean"] + 0.1 * grad)
    state["square"].copy_(0.99 * state["square"] + 0.01 * grad**2)
    state["peak"].copy_(torch.maximum(state["peak"], state["square"]))
    param.copy_(param - lr * state["mean"] / (state["peak"].sqrt() + 1e-8))
    return param


def amsgrad_example():
    square = torch.rand(60) + 0.1
    state = {"mean": torch.randn(60), "square": square, "peak": square.clone()}
    return torch.randn(60), torch.randn(60), state, 0.05


@sound("Updates all three tensors of the state dict in place.")
def amsgrad_state_dict():
    def fn(param, grad, state, lr):
        state["mean"].lerp_(grad, 0.1)
        state["square"].lerp_(grad.square(), 0.01)
        torch.maximum(state["peak"], state["square"], out=state["peak"])
        return param.addcdiv_(state["mean"], state["peak"].sqrt().add_(1e-8), value=-lr)

    return fn, amsgrad, amsgrad_example(), {}


@faulty("The running maximum is used but never stored; the returned parameter is right on this step.")
def amsgrad_peak_not_stored():
    def fn(param, grad, state, lr):
        state["mean"].lerp_(grad, 0.1)
        state["square"].lerp_(grad.square(), 0.01)
        peak = torch.maximum(state["peak"], state["square"])
        return param.addcdiv_(state["mean"], peak.sqrt().add_(1e-8), value=-lr)

    return fn, amsgrad, amsgrad_example(), {}


TENSORS_PER_LAUNCH = 16


def momentum_sgd(params, grads, velocities, lr, momentum):
    for param, grad, velocity in zip(params, grads, velocities, strict=True):
        velocity.copy_(momentum * velocity + grad)
        param.copy_(param - lr * velocity)


def launch_sgd(params, grads, velocities, lr, momentum):
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, grads)
    torch._foreach_add_(params, velocities, alpha=-lr)


@sound("Covers a list of 37 tensors in launches of 16, including the last partial launch.")
def foreach_sgd_in_launches():
    def fn(params, grads, velocities, lr, momentum):
        for start in range(0, len(params), TENSORS_PER_LAUNCH):
            part = slice(start, start + TENSORS_PER_LAUNCH)
            launch_sgd(params[part], grads[part], velocities[part], lr, momentum)

    return fn, momentum_sgd, (tensor_list(37), tensor_list(37), tensor_list(37), 0.1, 0.9), {}


@faulty("The tensor that finds the launch table full is dropped: the 17th and 34th of 37 are never updated.")
def foreach_sgd_skips_tensor_at_flush():
    def fn(params, grads, velocities, lr, momentum):
        table = []
        for tensors in zip(params, grads, velocities, strict=True):
            if len(table) == TENSORS_PER_LAUNCH:
                launch_sgd(*zip(*table), lr, momentum)
                table = []
            else:
                table.append(tensors)
        if table:
            launch_sgd(*zip(*table), lr, momentum)

    return fn, momentum_sgd, (tensor_list(37), tensor_list(37), tensor_list(37), 0.1, 0.9), {}


def clip_by_global_norm(grads, max_norm):
    norm = sum((grad**2).sum() for grad in grads).sqrt()
    for grad in grads:
        grad.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


@sound("Takes the norm of the norms, and skips the write when nothing needs clipping.")
def foreach_clip_skips_small_norms():
    def fn(grads, max_norm):
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        factor = max_norm / (norm + 1e-6)
        if not factor >= 1:
            torch._foreach_mul_(grads, factor)
        return norm

    return fn, clip_by_global_norm, ([0.02 * grad for grad in tensor_list(24)], 1.0), {}


@faulty("Each tensor is clipped by its own norm, not the global one; the example is below the threshold.")
def foreach_clip_per_tensor():
    def fn(grads, max_norm):
        norms = torch.stack(torch._foreach_norm(grads))
        torch._foreach_mul_(grads, (max_norm / (norms + 1e-6)).clamp(max=1).unbind())
        return torch.linalg.vector_norm(norms)

    return fn, clip_by_global_norm, ([0.02 * grad for grad in tensor_list(24)], 1.0), {}


def average_weights(averages, params, decay):
    for average, param in zip(averages, params, strict=True):
        average.copy_(decay * average + (1 - decay) * param)


@sound("Updates one flat bucket and copies it back into tensors of any layout.")
def weight_ema_flat_bucket():
    def fn(averages, params, decay):
        if not averages:
            return
        bucket = torch.cat([average.flatten() for average in averages])
        bucket.lerp_(torch.cat([param.flatten() for param in params]), 1 - decay)
        for average, part in zip(averages, bucket.split([average.numel() for average in averages])):
            average.copy_(part.view(average.shape))

    return fn, average_weights, (tensor_list(48), tensor_list(48), 0.99), {}


@faulty("flatten() copies a transposed or channels-last tensor, so its update is silently lost.")
def weight_ema_updates_a_copy():
    def fn(averages, params, decay):
        flat = [average.flatten() for average in averages]
        torch._foreach_lerp_(flat, [param.flatten() for param in params], 1 - decay)

    return fn, average_weights, (tensor_list(6), tensor_list(6), 0.99), {}


@sound("The trust ratio falls back to 1 when either norm is zero, as for the example's zero bias.")
def foreach_lars_zero_bias():
    def reference(params, grads, lr):
        for param, grad in zip(params, grads, strict=True):
            trust = param.norm() / grad.norm() if param.norm() > 0 and grad.norm() > 0 else 1
            param.copy_(param - lr * trust * grad)

    def fn(params, grads, lr):
        sizes, slopes = torch.stack(torch._foreach_norm(params)), torch.stack(torch._foreach_norm(grads))
        trust = torch.where((sizes > 0) & (slopes > 0), sizes / slopes, 1)
        torch._foreach_sub_(params, torch._foreach_mul(grads, (lr * trust).unbind()))

    return fn, reference, ([*tensor_list(5), torch.zeros(7)], [*tensor_list(5), torch.randn(7)], 0.1), {}


@sound("Coalesces repeated rows before squaring, and leaves the other rows untouched.")
def sparse_adagrad_coalesced():
    def reference(table, square, index, values, lr):
        grad = torch.zeros_like(table).index_add(0, index, values)
        square.add_(grad**2)
        table.sub_(lr * grad / (square + 1e-4).sqrt())

    def fn(table, square, index, values, lr):
        touched, slot = index.unique(return_inverse=True)
        grad = values.new_zeros(len(touched), table.shape[1]).index_add_(0, slot, values)
        square.index_add_(0, touched, grad.square())
        table.index_add_(0, touched, grad * (square[touched] + 1e-4).rsqrt(), alpha=-lr)

    example = torch.randn(20, 6), torch.rand(20, 6), torch.randint(20, (12,)), torch.randn(12, 6), 0.1
    return fn, reference, example, {}


@sound("Scales rows and columns separately instead of building the rank-one second moment.")
def adafactor_factored_scaling():
    def reference(param, grad, row, column, lr):
        row.copy_(0.9 * row + 0.1 * (grad**2 + 1e-8).mean(1))
        column.copy_(0.9 * column + 0.1 * (grad**2 + 1e-8).mean(0))
        param.sub_(lr * grad / (torch.outer(row, column) / row.mean()).sqrt())

    def fn(param, grad, row, column, lr):
        square = grad.square().add_(1e-8)
        row.lerp_(square.mean(1), 0.1)
        column.lerp_(square.mean(0), 0.1)
        param.addcmul_(grad * column.rsqrt(), (row / row.mean()).rsqrt()[:, None], value=-lr)

    return fn, reference, (torch.randn(8, 11), torch.randn(8, 11), torch.zeros(8), torch.zeros(11), 0.05), {}
