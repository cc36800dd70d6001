"""Pieces that several reports share."""

import torch


def leaf(*shape, scale=1.0, dtype=torch.float32):
    return (scale * torch.randn(shape, dtype=dtype)).requires_grad_()


def qkv(scale=1.0):
    return tuple(leaf(2, 2, 16, 8, scale=scale) for _ in range(3))


def widen(x):
    """Promote half precision to float32, as kernels do for their arithmetic."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def read_ignoring_strides(x):
    """Read x as a kernel that assumes row-major layout would, wrapping at the end of the storage."""
    if x.is_contiguous():
        return x
    size = x.untyped_storage().nbytes() // x.element_size()
    offsets = (x.storage_offset() + torch.arange(x.numel(), device=x.device)) % size
    return x.as_strided((size,), (1,), 0)[offsets].view(x.shape)


def band(q, k, left=None, right=None):
    """Let query i see keys i - left to i + right; None leaves a side open."""
    keep = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device)
    if left is not None:
        keep = keep.triu(-left)
    return keep if right is None else keep.tril(right)


def attention_weights(q, k, keep, cap=0.0):
    """Softmax over the kept keys; a query that sees none gets zeros."""
    scores = widen(q) @ widen(k).mT * q.shape[-1] ** -0.5
    if cap > 0:
        scores = cap * torch.tanh(scores / cap)
    sees_any = keep.any(-1, keepdim=True)
    return scores.masked_fill(~keep & sees_any, -torch.inf).softmax(-1) * sees_any


def attend(q, k, v, keep, cap=0.0):
    return (attention_weights(q, k, keep, cap) @ widen(v)).to(v.dtype)


class RecomputedAttention(torch.autograd.Function):
    """Attention whose backward rebuilds the weights under a mask of its own."""

    @staticmethod
    def forward(ctx, q, k, v, forward_mask, backward_mask):
        ctx.save_for_backward(q, k, v, backward_mask)
        return attend(q, k, v, forward_mask)

    @staticmethod
    def backward(ctx, grad):
        *inputs, keep = ctx.saved_tensors
        q, k, v, grad = map(widen, (*inputs, grad))
        p = attention_weights(q, k, keep)
        dp = grad @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return ds @ k, ds.mT @ q, p.mT @ grad, None, None


def products_of_others(x):
    """For each element, multiply the rest of its row, without dividing."""
    one = x.new_ones((*x.shape[:-1], 1))
    before = torch.cat([one, x], -1).cumprod(-1)[..., :-1]
    after = torch.cat([one, x.flip(-1)], -1).cumprod(-1)[..., :-1].flip(-1)
    return before * after


def rows_along(x, dim):
    return torch.atleast_1d(x).movedim(dim, -1)


def segment_softmax(scores, index, num_segments, shift=True):
    """Softmax among the rows that share an index."""
    x = widen(scores)
    zeros = x.new_zeros((num_segments, *x.shape[1:]))
    if shift:
        spread = index.reshape(-1, *[1] * (x.ndim - 1)).expand_as(x).long()
        x = x - zeros.scatter_reduce(0, spread, x.detach(), "amax", include_self=False)[index]
    exp = x.exp()
    return (exp / zeros.index_add(0, index, exp)[index]).to(scores.dtype)


def segment_softmax_by_loop(scores, index):
    out = scores.clone()
    for segment in index.unique():
        out[index == segment] = scores[index == segment].softmax(0)
    return out
