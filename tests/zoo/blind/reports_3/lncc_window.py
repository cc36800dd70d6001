import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/Project-MONAI/MONAI/issues/8780"
DESCRIPTION = "A radius in pixels is taken as a count of sigmas, so a correlation window is cut off centre."


def gaussian(sigma, sigmas, like):
    radius = int(sigma * sigmas + 0.5)
    offsets = torch.arange(-radius, radius + 1, dtype=like.dtype, device=like.device)
    return torch.exp(-0.5 * (offsets / sigma) ** 2)


def correlation_loss(pred, target, taps, eps):
    """Minus the mean squared local correlation of two image batches, for an odd number of taps."""
    window = torch.outer(taps, taps).reshape(-1, 1)

    def deviations(images):
        patches = F.unfold(widen(images).flatten(0, 1)[:, None], len(taps), padding=len(taps) // 2)
        return patches - (window * patches).sum(1, keepdim=True) / window.sum()

    a, b = deviations(pred), deviations(target)
    cross, var_a, var_b = ((window * product).sum(1) for product in (a * b, a * a, b * b))
    return -(cross.square() / ((var_a + eps) * (var_b + eps))).mean().to(pred.dtype)


def reference(pred, target, kernel_size=3, eps=1e-5):
    offsets = torch.arange(kernel_size, device=pred.device).to(widen(pred).dtype) - kernel_size // 2
    return correlation_loss(pred, target, torch.exp(-4.5 * (offsets / kernel_size) ** 2), eps)


def faulty(pred, target, kernel_size=3, eps=1e-5):
    taps = gaussian(kernel_size / 3, kernel_size // 2, widen(pred))
    return correlation_loss(pred, target, taps[:kernel_size], eps)


def fixed(pred, target, kernel_size=3, eps=1e-5):
    sigma = kernel_size / 3
    taps = gaussian(sigma, (kernel_size // 2) / sigma, widen(pred))
    return correlation_loss(pred, target, taps[:kernel_size], eps)


def example():
    return (leaf(2, 1, 12, 12), torch.randn(2, 1, 12, 12)), {}


def trigger():
    return example()[0], {"kernel_size": 9}
