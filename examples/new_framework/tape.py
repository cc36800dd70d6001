"""A toy framework with reverse-mode differentiation. It stands for yours, and never imports the harness."""

import numpy as np


class Tensor:
    def __init__(self, value, *parents):
        """Each parent is a tensor, and the function that takes this tensor's gradient to that one's."""
        self.value, self.parents = np.asarray(value), parents

    def __add__(self, other):
        return Tensor(self.value + other.value, (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other):
        return Tensor(
            self.value * other.value, (self, lambda g: g * other.value), (other, lambda g: g * self.value)
        )

    def exp(self):
        y = np.exp(self.value)
        return Tensor(y, (self, lambda g: g * y))

    def tanh(self):
        y = np.tanh(self.value)
        return Tensor(y, (self, lambda g: g * (1 - y * y)))

    def softmax(self, axis):
        e = np.exp(self.value - self.value.max(axis, keepdims=True, initial=-np.inf))
        y = e / e.sum(axis, keepdims=True)
        return Tensor(y, (self, lambda g: y * (g - (g * y).sum(axis, keepdims=True))))

    def wrong_softmax(self, axis):
        """The backward sums over the last axis, whichever was asked for."""
        y = self.softmax(axis).value
        return Tensor(y, (self, lambda g: y * (g - (g * y).sum(-1, keepdims=True))))


def gradient(output, cotangent, leaf):
    """The sum over every path from `output` back to `leaf`."""
    if output is leaf:
        return cotangent
    total = np.zeros_like(leaf.value)
    for parent, rule in output.parents:
        total += gradient(parent, _sum_to(rule(cotangent), parent.value.shape), leaf)
    return total


def _sum_to(g, shape):
    """Undo broadcasting."""
    g = np.sum(g, tuple(range(np.ndim(g) - len(shape))))
    return np.sum(g, tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
