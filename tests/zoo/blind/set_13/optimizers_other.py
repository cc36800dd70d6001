"""SGD and the other optimizer steps. Those that return nothing update their arguments in place."""

import torch

from .entry import FAULTY, SOUND, optimizer


@torch.no_grad()
def sgd(param, grad, buffer, step, *, lr, momentum, dampening, weight_decay, nesterov):
    grad = grad + weight_decay * param
    buffer.copy_(grad if step == 1 else momentum * buffer + (1 - dampening) * grad)
    param -= lr * (grad + momentum * buffer if nesterov else buffer)


@torch.no_grad()
def sgd_inplace(param, grad, buffer, step, *, lr, momentum, dampening, weight_decay, nesterov):
    if weight_decay != 0:
        grad = grad.add(param, alpha=weight_decay)
    if step == 1:
        buffer.copy_(grad)
    else:
        buffer.mul_(momentum).add_(grad, alpha=1 - dampening)
    param.add_(grad.add(buffer, alpha=momentum) if nesterov else buffer, alpha=-lr)


@torch.no_grad()
def sgd_fused(param, grad, buffer, step, *, lr, momentum, dampening, weight_decay, nesterov):
    decayed = grad.add(param, alpha=weight_decay)
    if step == 1:
        buffer.copy_(decayed)
    else:
        buffer.mul_(momentum).add_(decayed, alpha=1 - dampening)
    param.add_(grad.add(buffer, alpha=momentum) if nesterov else buffer, alpha=-lr)


@torch.no_grad()
def clipped_sgd(params, grads, *, lr, max_norm):
    norm = sum((grad**2).sum() for grad in grads) ** 0.5
    scale = min(1, max_norm / (norm + 1e-6))
    return [param - lr * scale * grad for param, grad in zip(params, grads, strict=True)]


@torch.no_grad()
def clipped_sgd_foreach(params, grads, *, lr, max_norm):
    norm = torch.stack(torch._foreach_norm(grads)).norm()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    return list(torch._foreach_add(params, torch._foreach_mul(grads, scale), alpha=-lr))


@torch.no_grad()
def clipped_sgd_fused(params, grads, *, lr, max_norm):
    norm = torch.stack(torch._foreach_norm(grads)).norm()
    return list(torch._foreach_add(params, torch._foreach_mul(grads, max_norm / (norm + 1e-6)), alpha=-lr))


@torch.no_grad()
def rmsprop(param, grad, square_avg, buffer, *, lr, alpha, eps, momentum):
    square_avg.copy_(alpha * square_avg + (1 - alpha) * grad**2)
    buffer.copy_(momentum * buffer + grad / (square_avg.sqrt() + eps))
    param -= lr * buffer


@torch.no_grad()
def rmsprop_inplace(param, grad, square_avg, buffer, *, lr, alpha, eps, momentum):
    square_avg.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
    param.add_(buffer.mul_(momentum).addcdiv_(grad, square_avg.sqrt().add_(eps)), alpha=-lr)


@torch.no_grad()
def rmsprop_flat(param, grad, square_avg, buffer, *, lr, alpha, eps, momentum):
    param, grad, square_avg, buffer = (tensor.reshape(-1) for tensor in (param, grad, square_avg, buffer))
    square_avg.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
    param.add_(buffer.mul_(momentum).addcdiv_(grad, square_avg.sqrt().add_(eps)), alpha=-lr)


@torch.no_grad()
def row_adagrad(table, indices, row_grads, square_sum, *, lr, eps):
    grad = torch.zeros_like(table).index_add(0, indices, row_grads)
    square_sum += grad**2
    table -= lr * grad / (square_sum.sqrt() + eps)


@torch.no_grad()
def row_adagrad_coalesced(table, indices, row_grads, square_sum, *, lr, eps):
    touched, inverse = indices.unique(return_inverse=True)
    grad = row_grads.new_zeros(len(touched), *table.shape[1:]).index_add_(0, inverse, row_grads)
    square_sum.index_add_(0, touched, grad.square())
    table.index_add_(0, touched, grad / square_sum[touched].sqrt_().add_(eps), alpha=-lr)


@torch.no_grad()
def row_adagrad_scattered(table, indices, row_grads, square_sum, *, lr, eps):
    square_sum.index_add_(0, indices, row_grads.square())
    table.index_add_(0, indices, row_grads / square_sum[indices].sqrt_().add_(eps), alpha=-lr)


@torch.no_grad()
def lion(param, grad, exp_avg, *, lr, beta1, beta2, weight_decay):
    direction = torch.sign(beta1 * exp_avg + (1 - beta1) * grad)
    return param - lr * (direction + weight_decay * param), beta2 * exp_avg + (1 - beta2) * grad


@torch.no_grad()
def lion_fused(param, grad, exp_avg, *, lr, beta1, beta2, weight_decay):
    exp_avg = exp_avg.lerp(grad, 1 - beta2)
    direction = exp_avg.lerp(grad, 1 - beta1).sign_()
    return param.mul(1 - lr * weight_decay).sub_(direction, alpha=lr), exp_avg


@torch.no_grad()
def adadelta(param, grad, square_avg, delta_avg, *, lr, rho, eps):
    square_avg = rho * square_avg + (1 - rho) * grad**2
    delta = (delta_avg + eps).sqrt() / (square_avg + eps).sqrt() * grad
    return param - lr * delta, square_avg, rho * delta_avg + (1 - rho) * delta**2


@torch.no_grad()
def adadelta_fused(param, grad, square_avg, delta_avg, *, lr, rho, eps):
    square_avg = square_avg.mul(rho).addcmul_(grad, grad, value=1 - rho)
    delta = square_avg.add(eps).rsqrt_().mul_(grad).mul_(delta_avg.add(eps).sqrt_())
    return param.sub(delta, alpha=lr), square_avg, delta_avg.mul(rho).addcmul_(delta, delta, value=1 - rho)


@torch.no_grad()
def factored_rms(param, grad, row_avg, column_avg, *, lr, decay, eps):
    row_avg.copy_(decay * row_avg + (1 - decay) * (grad**2 + eps).mean(1))
    column_avg.copy_(decay * column_avg + (1 - decay) * (grad**2 + eps).mean(0))
    param -= lr * grad / torch.outer(row_avg / row_avg.mean(), column_avg).sqrt()


@torch.no_grad()
def factored_rms_broadcast(param, grad, row_avg, column_avg, *, lr, decay, eps):
    squares = grad.square().add_(eps)
    row_avg.mul_(decay).add_(squares.mean(1), alpha=1 - decay)
    column_avg.mul_(decay).add_(squares.mean(0), alpha=1 - decay)
    param.addcmul_(grad * (row_avg / row_avg.mean()).rsqrt_()[:, None], column_avg.rsqrt(), value=-lr)


def fresh(states, *step, **hyperparameters):
    def example():
        tensors = [torch.randn(8, 16), torch.randn(8, 16)] + [torch.zeros(8, 16) for _ in range(states)]
        return (*tensors, *step), dict(hyperparameters)

    return example


def tensor_lists():
    params, grads = ([torch.randn(8, 16), torch.randn(8)] for _ in range(2))
    return (params, grads), {"lr": 0.1, "max_norm": 1.0}


def sparse_rows():
    args = torch.randn(16, 8), torch.tensor([1, 4, 7, 12]), torch.randn(4, 8), torch.zeros(16, 8)
    return args, {"lr": 0.1, "eps": 1e-10}


def factored():
    args = torch.randn(8, 16), torch.randn(8, 16), torch.zeros(8), torch.zeros(16)
    return args, {"lr": 0.01, "decay": 0.9, "eps": 1e-12}


sgd_example = fresh(1, 1, lr=0.1, momentum=0.9, dampening=0.0, weight_decay=0.01, nesterov=False)
rmsprop_example = fresh(2, lr=0.01, alpha=0.99, eps=1e-8, momentum=0.9)
lion_example = fresh(1, lr=1e-3, beta1=0.9, beta2=0.99, weight_decay=0.1)

ENTRIES = [
    optimizer(
        "sgd_inplace",
        SOUND,
        sgd_inplace,
        sgd,
        sgd_example,
        "SGD with momentum, dampening, weight decay and Nesterov's look-ahead, in place.",
    ),
    optimizer(
        "sgd_fused",
        FAULTY,
        sgd_fused,
        sgd,
        sgd_example,
        "Nesterov's look-ahead uses the gradient from before weight decay.",
    ),
    optimizer(
        "clipped_sgd_foreach",
        SOUND,
        clipped_sgd_foreach,
        clipped_sgd,
        tensor_lists,
        "SGD with global norm clipping by foreach operations.",
    ),
    optimizer(
        "clipped_sgd_fused",
        FAULTY,
        clipped_sgd_fused,
        clipped_sgd,
        tensor_lists,
        "The clipping factor is not capped at one, so small gradients are scaled up.",
    ),
    optimizer(
        "rmsprop_inplace",
        SOUND,
        rmsprop_inplace,
        rmsprop,
        rmsprop_example,
        "RMSprop with momentum, in place.",
    ),
    optimizer(
        "rmsprop_flat",
        FAULTY,
        rmsprop_flat,
        rmsprop,
        rmsprop_example,
        "Flattening copies a non-contiguous tensor, so its update is lost.",
    ),
    optimizer(
        "row_adagrad_coalesced",
        SOUND,
        row_adagrad_coalesced,
        row_adagrad,
        sparse_rows,
        "Sparse Adagrad that sums the gradients of repeated rows first.",
    ),
    optimizer(
        "row_adagrad_scattered",
        FAULTY,
        row_adagrad_scattered,
        row_adagrad,
        sparse_rows,
        "The gradients of a repeated row are squared before they are summed.",
    ),
    optimizer(
        "lion_fused",
        FAULTY,
        lion_fused,
        lion,
        lion_example,
        "The momentum is updated before the direction is taken from it.",
    ),
    optimizer(
        "adadelta_fused",
        SOUND,
        adadelta_fused,
        adadelta,
        fresh(2, lr=1.0, rho=0.9, eps=1e-6),
        "Adadelta with few temporaries that returns the new values.",
    ),
    optimizer(
        "factored_rms_broadcast",
        SOUND,
        factored_rms_broadcast,
        factored_rms,
        factored,
        "An Adafactor-style step that never forms the full second moment.",
    ),
]
