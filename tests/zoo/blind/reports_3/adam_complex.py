import torch

SOURCE = "https://github.com/yhtang/FunFact/pull/224"
DESCRIPTION = "Adam's second moment takes the square of a complex gradient in place of its squared modulus."


def update(param, grad, square, m, v, step, lr, betas, eps):
    m = m + (1 - betas[0]) * (grad - m)
    v = v + (1 - betas[1]) * (square - v)
    denominator = v.sqrt() / (1 - betas[1] ** step) ** 0.5 + eps
    return param - lr / (1 - betas[0] ** step) * m / denominator, m, v


def reference(param, grad, m, v, step=1, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    m = betas[0] * m + (1 - betas[0]) * grad
    v = betas[1] * v + (1 - betas[1]) * grad.abs().square()
    m_hat, v_hat = m / (1 - betas[0] ** step), v / (1 - betas[1] ** step)
    return param - lr * m_hat / (v_hat.sqrt() + eps), m, v


def faulty(param, grad, m, v, step=1, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    return update(param, grad, grad * grad, m, v, step, lr, betas, eps)


def fixed(param, grad, m, v, step=1, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    return update(param, grad, (grad * grad.conj()).real, m, v, step, lr, betas, eps)


def inputs(dtype):
    param, grad = torch.randn(4, 8, dtype=dtype), torch.randn(4, 8, dtype=dtype)
    return (param, grad, torch.zeros_like(param), torch.zeros_like(param)), {}


def example():
    return inputs(torch.float32)


def trigger():
    return inputs(torch.complex64)
