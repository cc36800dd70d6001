"""Kernels written as their authors would: blocked, in float32, from saved statistics. Each has a `fault`."""

import math

import torch

BLOCK = 128


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def total(x, half=None):
    """The sum along the last axis. Given `half`, it is kept in that dtype, eight elements at a time."""
    if half is None or not x.numel():
        return x.sum(-1, keepdim=True)
    running = 0
    for part in torch.nn.functional.pad(x, (0, -x.shape[-1] % 8)).unflatten(-1, (-1, 8)).sum(-1).unbind(-1):
        running = (running + part).to(half)
    return running[..., None].to(x.dtype)


def online_logsumexp(x, fault, dtype):
    """The peak and the sum below it, in one pass over blocks of the last axis."""
    if fault == "no_max":
        return 0, total(x.exp())
    if fault == "half_accumulator":
        return x.amax(-1, True), total((x - x.amax(-1, True)).exp(), dtype)
    if fault == "zero_padding":
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % 4))
    if fault == "dropped_tail" and x.shape[-1] > BLOCK:
        x = x[..., : x.shape[-1] // BLOCK * BLOCK]
    peak = torch.full((*x.shape[:-1], 1), 0 if fault == "peak_starts_at_zero" else -math.inf, dtype=x.dtype)
    mass = torch.zeros_like(peak)
    for block in x.split(BLOCK, -1) if x.numel() else ():
        new = torch.maximum(peak, block.amax(-1, True))
        safe = new if fault == "masked_block" else new.masked_fill(new == -math.inf, 0)
        mass = mass * (1 if fault == "no_rescale" else (peak - safe).exp()) + total((block - safe).exp())
        peak = new
    return peak, mass


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim, fault):
        rows = torch.atleast_1d(wide(x)).movedim(dim, -1)
        peak, mass = online_logsumexp(rows, fault, x.dtype)
        y = ((rows - peak).exp() / mass).movedim(-1, dim).reshape(x.shape).to(x.dtype)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx, g):
        y = wide(ctx.saved_tensors[0])
        return y * (g - (y * g).sum(ctx.dim, keepdim=True)), None, None


def softmax(x, dim, fault=None):
    return Softmax.apply(x, dim, fault)


class RowNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps, centre, fault):
        rows, count = wide(x), x.shape[-1]
        half = x.dtype if fault == "half_accumulator" else None
        mean = total(rows, half) / count if centre else 0
        squares = wide((rows - mean).to(x.dtype) ** 2) if fault == "half_squares" else (rows - mean) ** 2
        variance = total(squares, half) / (count - (fault == "unbiased" and count > 1))
        if fault == "one_pass_variance":
            variance = total(rows * rows) / count - mean * mean
        if fault == "unmasked_padding":
            variance = variance + -count % 4 * mean * mean / count
        scale = (variance + (1e-6 if fault == "fixed_eps" else eps)).rsqrt()
        if fault == "eps_outside_root":
            scale = 1 / (variance.sqrt() + eps)
        ctx.saved = (rows - mean) * scale, scale, wide(weight), centre, fault, x.dtype
        return (ctx.saved[0] * weight + bias).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        unit, scale, weight, centre, fault, dtype = ctx.saved
        pulled = g * weight
        to_x = scale * (pulled - centre * pulled.mean(-1, True) - unit * (pulled * unit).mean(-1, True))
        half = dtype if fault == "half_weight_gradient" else None
        return to_x, total((g * unit).T, half)[:, 0], wide(g).sum(0), None, None, None


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5, centre=True, fault=None):
    count = math.prod(normalized_shape)
    weight = x.new_ones(count) if weight is None else weight.flatten()
    bias = x.new_zeros(count) if bias is None else bias.flatten()
    return RowNorm.apply(x.reshape(-1, count), weight, bias, eps, centre, fault).reshape(x.shape)


def rms_norm(x, normalized_shape, weight=None, eps=None, fault=None):
    return layer_norm(x, normalized_shape, weight, None, eps or torch.finfo(x.dtype).eps, False, fault)


class CrossEntropy(torch.autograd.Function):
    """Keeps the logsumexp alone, and forms the gradient as softmax minus target."""

    @staticmethod
    def forward(ctx, x, shares, fault):
        peak, mass = online_logsumexp(wide(x), fault, x.dtype)
        ctx.saved = wide(x) - (peak + mass.log()), shares, fault
        return -torch.where(shares != 0, shares * ctx.saved[0], 0).sum(-1)

    @staticmethod
    def backward(ctx, g):
        log_probs, shares, fault = ctx.saved
        mass = shares.sum(-1, True) if fault != "ignored_rows_get_gradient" else shares.sum(-1, True).clamp(1)
        return g[..., None] * (log_probs.exp() * mass - shares), -g[..., None] * log_probs, None


def cross_entropy(
    x, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0, fault=None
):
    axis = min(1, x.ndim - 1)
    x = x.movedim(axis, -1)
    weight = wide(x.new_ones(x.shape[-1]) if weight is None else weight)
    if target.is_floating_point():
        chosen, kept, count = wide(target.movedim(axis, -1)), 1, x[..., 0].numel()
    else:
        kept = (target != ignore_index)[..., None].to(weight.dtype)
        chosen = (target[..., None] == torch.arange(x.shape[-1])) * kept
        counts = {"ignored_are_counted": target.numel(), "unweighted_count": kept.sum()}
        count = counts.get(fault, (chosen * weight).sum())
    spread = label_smoothing / (x.shape[-1] - (fault == "smoothing_skips_target"))
    losses = CrossEntropy.apply(x, (chosen * (1 - label_smoothing) + kept * spread) * weight, fault)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction].to(x.dtype)


class FlashAttention(torch.autograd.Function):
    """Rounds the probabilities to the working dtype before each product, as tensor cores need."""

    @staticmethod
    def forward(ctx, query, key, value, bias, scale, fault):
        dtype = query.dtype
        query, key, value = wide(query), wide(key), wide(value)
        scores = query @ key.mT * scale + bias
        peak, mass = online_logsumexp(scores, fault, dtype)
        probabilities = (scores - (peak + mass.log())).exp()
        if fault != "unseeing_row":
            probabilities = probabilities.masked_fill(mass == 0, 0)
        y = (wide(probabilities.to(dtype)) @ value).to(dtype)
        ctx.saved = query, key, value, probabilities, y.clone(), scale, fault
        return y

    @staticmethod
    def backward(ctx, g):
        query, key, value, probabilities, y, scale, fault = ctx.saved
        g = wide(g)
        to_scores = wide((probabilities * (g @ value.mT - (g * y).sum(-1, True))).to(y.dtype))
        if fault == "default_scale_in_backward":
            scale = query.shape[-1] ** -0.5
        to_value = wide(probabilities.to(y.dtype)).mT @ g
        to_bias = None if fault == "no_mask_gradient" else to_scores
        return to_scores @ key * scale, to_scores.mT @ query * scale, to_value, to_bias, None, None


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, fault=None
):
    if enable_gqa:
        heads, shared = torch.arange(query.shape[-3]), key.shape[-3]
        source = heads % shared if fault == "heads_tiled" else heads // (len(heads) // shared)
        key, value = key[..., source, :, :], value[..., source, :, :]
    queries, keys = query.shape[-2], key.shape[-2]
    if is_causal:
        attn_mask = (
            torch.ones(queries, keys).tril(keys - queries if fault == "causal_from_the_end" else 0) > 0
        )
    bias = query.new_zeros(()) if attn_mask is None else attn_mask
    bias = torch.where(bias, 0, -math.inf) if bias.dtype == torch.bool else bias
    return FlashAttention.apply(query, key, value, bias, scale or query.shape[-1] ** -0.5, fault)


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p, fault):
        draws = torch.rand(x.numel())
        if fault == "mask_repeats_by_block":
            draws = draws[torch.arange(x.numel()) % 1024]
        kept = draws < p if fault == "keeps_share_p" and 0 < p < 1 else draws >= p
        factor = 1 if fault == "unscaled" or p == 1 else 1 / (1 - p)
        ctx.mask = wide(kept.reshape(x.shape).to(x.dtype)) * factor
        ctx.fault = fault
        return (x * ctx.mask).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        mask = (
            ctx.mask.flatten().roll(1).reshape(g.shape) if ctx.fault == "other_mask_in_backward" else ctx.mask
        )
        return g * mask, None, None


def dropout(x, p=0.5, training=True, fault=None):
    return Dropout.apply(x, p, fault) if training or fault == "drops_in_evaluation" else x.clone()
