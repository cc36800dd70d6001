"""Selection on data with many ties: top-k, sort, median, max pooling and segment max."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import labels, leaf, randn, require, wide

ENTRIES = []
sound, faulty = labels(ENTRIES)


def quantised(*shape, dtype=torch.float32, step=0.25):
    return leaf((torch.randn(shape) / step).round() * step, dtype)


def order(x, descending=False):
    """Sort order along the last axis, with the later of two equal elements first."""
    return x.shape[-1] - 1 - x.detach().flip(-1).argsort(dim=-1, descending=descending, stable=True)


def top_gates(logits, k):
    return logits.topk(k).values.softmax(-1)


def top_mean(x, k):
    return x.topk(k).values.mean(-1)


@sound
def router_gates(n=32):
    """Among tied logits it picks the later expert, which gives the same gates and a valid subgradient."""

    def gates(logits, k):
        require(0 < k <= logits.shape[-1], "k is out of range")
        return wide(logits.gather(-1, order(logits, True)[..., :k])).softmax(-1).to(logits.dtype)

    return gates, top_gates, (quantised(n, 16, dtype=torch.bfloat16),), {"k": 3}


@sound
def hard_example_mean(n=40):
    """Elements tied at the threshold share the remaining places equally."""

    def mean(x, k):
        threshold = x.detach().topk(k).values[..., -1:]
        above, tied = x > threshold, x == threshold
        share = (k - above.sum(-1, keepdim=True)).double() / tied.sum(-1, keepdim=True)
        weights = (above + tied * share) / k
        return (x.masked_fill(x < threshold, 0) * weights).sum(-1).to(x.dtype)

    return mean, top_mean, (quantised(6, n, step=0.5),), {"k": 5}


@faulty
def threshold_mean(n=24):
    """It keeps everything at or above the k-th value, so ties add extra terms."""

    def mean(x, k):
        threshold = x.detach().topk(k).values[..., -1:]
        return x.masked_fill(x < threshold, 0).sum(-1) / k

    return mean, top_mean, (randn(6, n),), {"k": 4}


class Sort(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index_dtype):
        index = order(x)
        ctx.save_for_backward(index.to(index_dtype))
        return x.gather(-1, index)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (index,) = ctx.saved_tensors
        return torch.zeros_like(grad).scatter_add_(-1, index.long(), grad), None


def sort(x):
    return x.sort(-1).values


@sound
def sort_later_first(n=50):
    """It orders ties in reverse, which is another valid permutation."""
    return lambda x: Sort.apply(x, torch.int64), sort, (quantised(5, n, dtype=torch.float16),), {}


@faulty
def sort_compact_indices(n=64):
    """It saves the permutation as uint8, which wraps for rows longer than 256."""
    return lambda x: Sort.apply(x, torch.uint8), sort, (quantised(5, n, dtype=torch.float16),), {}


def median(x):
    return x.median(-1).values


@sound
def median_shared(n=30):
    """It spreads the gradient evenly over the elements equal to the lower median."""

    class Median(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            require(not x.isnan().any(), "NaN has no rank")
            value = x.kthvalue((x.shape[-1] + 1) // 2).values
            ctx.save_for_backward(x == value[..., None])
            return value

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (tied,) = ctx.saved_tensors
            return torch.where(tied, (wide(grad) / tied.sum(-1))[..., None], 0)

    return Median.apply, median, (quantised(8, n, step=0.5),), {}


@faulty
def median_middle(n=21):
    """For rows of even length it returns the upper median instead of the lower."""

    def middle(x):
        return x.gather(-1, order(x)[..., x.shape[-1] // 2, None]).squeeze(-1)

    return middle, median, (quantised(8, n, dtype=torch.bfloat16),), {}


def pool(x):
    return F.max_pool2d(x, 3, 2, 1)


def separable_pool(x, fill=-torch.inf):
    windows = F.pad(x, (1, 1, 1, 1), value=fill).unfold(-2, 3, 2).max(-1).values
    return windows.unfold(-1, 3, 2).max(-1).values


@sound
def max_pool_separable(n=56):
    """It pools columns and then rows, so a different tied element wins."""
    return separable_pool, pool, (quantised(4, 32, n, 56, dtype=torch.float16),), {}


@sound
def max_pool_shared(n=11):
    """It splits each window's gradient among the tied maxima."""

    def shared(x):
        windows = F.pad(wide(x), (1, 1, 1, 1), value=-torch.inf).unfold(-2, 3, 2).unfold(-2, 3, 2)
        return windows.amax((-2, -1)).to(x.dtype)

    return shared, pool, (leaf(quantised(2, 3, n, 9, step=0.5).detach().relu(), torch.bfloat16),), {}


@faulty
def max_pool_padded(n=10):
    """It pads with zeros, which win in border windows whose inputs are all negative."""
    x = leaf(quantised(2, 3, n, 12).detach().relu(), torch.float16)
    return lambda x: separable_pool(x, 0.0), pool, (x,), {}


def segment_max(x, segment, count):
    """The maximum of each segment's rows; an empty segment gives zero."""
    member = segment == torch.arange(count, device=x.device)[:, None]
    return torch.where(member[..., None], x, -torch.inf).amax(1).masked_fill(~member.any(1, keepdim=True), 0)


class SegmentMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, segment, count, single_winner):
        require(x.dim() == 2 and segment.shape == x.shape[:1], "expected one segment per row")
        index = segment[:, None].expand_as(x)
        out = x.new_zeros(count, x.shape[1]).scatter_reduce_(0, index, x, "amax", include_self=False)
        winner = x == out[segment]
        if single_winner:
            rows = torch.arange(len(x), device=x.device)[:, None]
            last = index.new_full(out.shape, -1).scatter_reduce_(
                0, index, torch.where(winner, rows, -1), "amax"
            )
            winner = rows == last[segment]
        ctx.save_for_backward(segment, winner)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        segment, winner = ctx.saved_tensors
        return torch.where(winner, grad[segment], 0), None, None, None


@sound
def segment_max_last(n=60):
    """The last tied row takes the whole gradient, where the reference splits it."""

    def last(x, segment, count):
        return SegmentMax.apply(x, segment, count, True)

    return last, segment_max, (quantised(n, 6, dtype=torch.bfloat16, step=0.5), torch.randint(7, (n,)), 7), {}


@faulty
def segment_max_equal(n=40):
    """Every tied row takes the whole gradient."""

    def equal(x, segment, count):
        return SegmentMax.apply(x, segment, count, False)

    return equal, segment_max, (randn(n, 6), torch.randint(7, (n,)), 7), {}


@sound
def running_max_doubling(n=37):
    """Its log-step scan keeps the earlier of two tied elements, where cummax keeps the later."""

    def scan(x):
        require(not x.isnan().any(), "NaN has no rank")
        out, shift = x.clone(), 1
        while shift < x.shape[-1]:
            earlier, later = out[..., :-shift], out[..., shift:]
            out = torch.cat([out[..., :shift], torch.where(later > earlier, later, earlier)], -1)
            shift *= 2
        return out

    return scan, lambda x: x.cummax(-1).values, (quantised(5, n, step=0.5),), {}
