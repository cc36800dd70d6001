"""Mixed precision: loss scaling, master weights and half-precision kernels."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import faulty, leaf, modules, rows, sound, widen


def unscale(grads, scale, found_inf):
    for grad in grads:
        if not grad.isfinite().all():
            found_inf.fill_(1)
        grad.div_(scale)


def scaled_grads():
    return [1024 * torch.randn(3 + i) for i in range(10)], torch.tensor(1024.0), torch.tensor(0.0)


@sound("The flag is raised by an infinity or NaN in any tensor and is never cleared.")
def unscale_and_flag_overflow():
    def fn(grads, scale, found_inf):
        finite = torch.cat([grad.flatten() for grad in grads]).isfinite().all()
        found_inf.masked_fill_(~finite, 1)
        torch._foreach_mul_(grads, scale.reciprocal())

    return fn, unscale, scaled_grads(), {}


@faulty("Each tensor overwrites the flag, so only an overflow in the last tensor is reported.")
def unscale_flag_keeps_last_tensor():
    def fn(grads, scale, found_inf):
        for grad in grads:
            found_inf.copy_(~grad.isfinite().all())
        torch._foreach_mul_(grads, scale.reciprocal())

    return fn, unscale, scaled_grads(), {}


def update_scale(scale, streak, overflow, interval):
    if overflow:
        scale.mul_(0.5)
        streak.zero_()
    elif streak + 1 >= interval:
        scale.mul_(2)
        streak.zero_()
    else:
        streak.add_(1)


def scaler_state():
    return torch.tensor(1024.0), torch.tensor(2), torch.tensor(False)


@sound("The branch-free update resets the streak after both growth and overflow.")
def loss_scale_update_branch_free():
    def fn(scale, streak, overflow, interval):
        grow = streak.add_(1) >= interval
        scale.copy_(torch.where(overflow, scale / 2, torch.where(grow, scale * 2, scale)))
        streak.masked_fill_(grow | overflow, 0)

    return fn, update_scale, scaler_state(), {"interval": 8}


@faulty("An overflow halves the scale but does not reset the streak of good steps.")
def loss_scale_streak_survives_overflow():
    def fn(scale, streak, overflow, interval):
        grow = streak.add_(1) >= interval
        scale.copy_(torch.where(overflow, scale / 2, torch.where(grow, scale * 2, scale)))
        streak.masked_fill_(grow, 0)

    return fn, update_scale, scaler_state(), {"interval": 8}


def master_sgd(param, master, grad, lr, loss_scale):
    master.copy_(master - lr * grad.to(master.dtype) / loss_scale)
    param.copy_(master)
    return param


def master_example(dtype):
    master = torch.randn(16, 12)
    return master.to(dtype, copy=True), master, (128 * torch.randn(16, 12)).to(dtype), 1e-3, 128.0


@sound("Steps the float32 master and rounds it once into the float16 parameter.")
def master_weights_float16():
    def fn(param, master, grad, lr, loss_scale):
        return param.copy_(master.add_(widen(grad), alpha=-lr / loss_scale))

    return fn, master_sgd, master_example(torch.float16), {}


@faulty("The master is refreshed from the rounded bfloat16 parameter, so small updates never add up.")
def master_weights_rounded_each_step():
    def fn(param, master, grad, lr, loss_scale):
        param.copy_(torch.add(master, widen(grad), alpha=-lr / loss_scale))
        master.copy_(param)
        return param

    return fn, master_sgd, master_example(torch.bfloat16), {}


class WideLayerNorm(nn.LayerNorm):
    def forward(self, x):
        var, mean = torch.var_mean(widen(x), -1, correction=0, keepdim=True)
        normal = (widen(x) - mean) * torch.rsqrt(var + self.eps)
        return torch.addcmul(widen(self.bias), normal, widen(self.weight)).to(x.dtype)


@sound("Computes in float32 and rounds the output and each gradient once.")
def layer_norm_bfloat16():
    module, reference = WideLayerNorm(32).bfloat16(), nn.LayerNorm(32).bfloat16()
    return modules(module, reference, leaf(12, 32, dtype=torch.bfloat16))


class BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(x, bias)
        return F.gelu(widen(x) + widen(bias)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, bias = ctx.saved_tensors
        grad_x = torch.ops.aten.gelu_backward(widen(grad), widen(x) + widen(bias))
        return grad_x.to(x.dtype), rows(grad_x).sum(0).to(bias.dtype)


class AtomicBiasGelu(BiasGelu):
    @staticmethod
    def backward(ctx, grad):
        x, bias = ctx.saved_tensors
        grad_x = torch.ops.aten.gelu_backward(widen(grad), widen(x) + widen(bias)).to(x.dtype)
        grad_bias = torch.zeros_like(bias)
        for row in rows(grad_x):
            grad_bias += row
        return grad_x, grad_bias


def bias_gelu(x, bias):
    return F.gelu(widen(x) + widen(bias)).to(x.dtype)


@sound("The bias gradient is summed in float32.")
def bias_gelu_float16():
    example = leaf(24, 16, dtype=torch.float16), leaf(16, dtype=torch.float16)
    return BiasGelu.apply, bias_gelu, example, {}


@faulty("The bias gradient is summed row by row in bfloat16, so it stalls on a few thousand rows.")
def bias_gelu_grad_summed_in_bfloat16():
    example = leaf(4, 16, dtype=torch.bfloat16), leaf(16, dtype=torch.bfloat16)
    return AtomicBiasGelu.apply, bias_gelu, example, {}


@sound("Takes float16 logits and returns a scaled float32 loss, so large scales do not overflow it.")
def scaled_loss_from_float16_logits():
    def reference(logits, labels, loss_scale):
        return F.cross_entropy(widen(logits), labels) * loss_scale

    def fn(logits, labels, loss_scale):
        kept = labels != -100
        return -loss_scale * widen(logits)[kept].log_softmax(1).gather(1, labels[kept, None]).mean()

    return fn, reference, (leaf(16, 20, dtype=torch.float16), torch.randint(20, (16,)), 4096.0), {}


@sound("Accumulates bfloat16 gradients into float32 buffers and then clears them.")
def foreach_accumulate_main_grads():
    def reference(main_grads, grads, weight):
        for main, grad in zip(main_grads, grads, strict=True):
            main.copy_(main + weight * grad.to(main.dtype))
            grad.zero_()

    def fn(main_grads, grads, weight):
        torch._foreach_add_(main_grads, [widen(grad) for grad in grads], alpha=weight)
        torch._foreach_zero_(grads)

    grads = [torch.randn(4 + i).bfloat16() for i in range(20)]
    return fn, reference, ([torch.randn(grad.shape) for grad in grads], grads, 0.25), {}
