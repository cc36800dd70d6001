"""The gradient of x times its transpose omits the share that arrives through the transpose."""

from .common import leaf, widen

SOURCE = "https://github.com/NervanaSystems/neon/issues/169"
FIX = "Both uses of x add to its gradient."


def reference(x):
    return x @ x.mT


def make(faulty):
    def gram(x):
        wide = widen(x)
        return (wide @ (wide.mT.detach() if faulty else wide.mT)).to(x.dtype)

    return gram


def example():
    return (leaf(4, 8),), {}


trigger = example
