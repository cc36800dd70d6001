"""Pairs that train the decoder as a language model."""

from functools import partial

import torch
import torch.nn.functional as F

from . import decoder
from .common import faulty, run, sgd, sound, stream, swapped
from .decoder import VOCAB, Decoder, KernelRMSNorm

IGNORE = -100
LENGTHS = torch.tensor([9, 7, 4, 8])
CAP = 30.0
ATTENTIONS = ("blocks.0.attn", "blocks.1.attn")
NORMS = ("blocks.0.attn_norm", "blocks.0.mlp_norm", "blocks.1.attn_norm", "blocks.1.mlp_norm", "norm")


def batch(step, length=9):
    tokens = torch.randint(VOCAB, (4, length + 1), generator=stream(step))
    return tokens[:, :-1], tokens[:, 1:]


def padded_batch(step):
    tokens, labels = batch(step)
    return tokens, labels.masked_fill(torch.arange(9) >= LENGTHS[:, None], IGNORE)


def cross_entropy(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction)


def padded_loss(model, step):
    tokens, labels = padded_batch(step)
    return cross_entropy(model(tokens), labels)


def growing_loss(model, step):
    tokens, labels = batch(step, length=8 + 2 * step)
    return cross_entropy(model(tokens), labels)


def autocast_loss(model, step):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return padded_loss(model, step)


def token_weighted_losses(model, step):
    tokens, labels = padded_batch(step)
    for inputs, targets in zip(tokens.chunk(4), labels.chunk(4)):
        yield cross_entropy(model(inputs), targets, "sum") / LENGTHS.sum()


def equally_weighted_losses(model, step):
    tokens, labels = padded_batch(step)
    for inputs, targets in zip(tokens.chunk(2), labels.chunk(2)):
        yield cross_entropy(model(inputs), targets) / 2


def packed_loss(model, step, separate=True):
    tokens, labels = padded_batch(step)
    real = labels != IGNORE
    documents, positions = real.nonzero().unbind(1)
    logits = model(tokens[real][None], positions, documents if separate else None)
    return cross_entropy(logits, labels[real][None])


class LinearCrossEntropy(torch.autograd.Function):
    """The head, a soft cap on the logits and the loss, computed a few rows at a time."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, differentiate_cap):
        loss, grad_rows, grad_weight = 0, [], torch.zeros_like(weight)
        for rows, targets in zip(hidden.split(8), labels.split(8)):
            squashed = torch.tanh(rows @ weight.T / CAP)
            loss = loss + F.cross_entropy(CAP * squashed, targets, reduction="sum")
            grad = ((CAP * squashed).softmax(-1) - F.one_hot(targets, VOCAB)) / len(labels)
            if differentiate_cap:
                grad *= 1 - squashed.square()
            grad_rows.append(grad @ weight)
            grad_weight.addmm_(grad.T, rows)
        ctx.save_for_backward(torch.cat(grad_rows), grad_weight)
        return loss / len(labels)

    @staticmethod
    def backward(ctx, grad):
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad * grad_hidden, grad * grad_weight, None, None


def capped_loss(model, step):
    tokens, labels = batch(step)
    return cross_entropy(CAP * torch.tanh(model(tokens) / CAP), labels)


def chunked_loss(model, step, differentiate_cap=True):
    tokens, labels = batch(step)
    hidden = model.hidden(tokens).flatten(0, 1)
    return LinearCrossEntropy.apply(hidden, model.head.weight, labels.flatten(), differentiate_cap)


def tied_through_data():
    model = Decoder()
    model.head.weight.data.copy_(model.embed.weight.data)
    return model


def with_feed_forward(cls, *names):
    return run(swapped(partial(Decoder, dropout=0.1), partial(cls, 0.1), *names), padded_loss)


def with_norm(kernel, *names):
    return run(swapped(Decoder, partial(KernelRMSNorm, kernel), *names), padded_loss)


plain = run(Decoder, padded_loss)
with_dropout = run(partial(Decoder, dropout=0.1), padded_loss)

ENTRIES = [
    sound(
        "decoder_sdpa",
        "Attention uses the fused kernel with grouped queries, and rotates by complex multiplication.",
        run(swapped(Decoder, decoder.FusedAttention, *ATTENTIONS), growing_loss),
        run(Decoder, growing_loss),
    ),
    sound(
        "decoder_online_softmax",
        "Attention runs over tiles of keys with a running maximum and sum.",
        run(swapped(Decoder, decoder.OnlineAttention, *ATTENTIONS), padded_loss, sgd),
        run(Decoder, padded_loss, sgd),
    ),
    sound(
        "decoder_rms_kernel",
        "Every RMS norm has a hand-written backward.",
        with_norm(decoder.RMSNormKernel, *NORMS),
        plain,
    ),
    sound(
        "decoder_checkpoint_dropout",
        "The feed-forward layers, which have dropout, are checkpointed.",
        with_feed_forward(decoder.CheckpointedFeedForward, "blocks.0.mlp", "blocks.1.mlp"),
        with_dropout,
    ),
    sound(
        "decoder_accumulation",
        "Four micro-batches are each divided by the token count of the whole batch.",
        run(Decoder, token_weighted_losses),
        plain,
    ),
    sound(
        "decoder_packing",
        "Documents are packed into one row with a block-diagonal mask and restarted positions.",
        run(Decoder, packed_loss),
        plain,
    ),
    sound(
        "decoder_chunked_loss",
        "The tied head and the soft-capped loss are fused and computed in chunks.",
        run(partial(Decoder, tied=True), chunked_loss),
        run(partial(Decoder, tied=True), capped_loss),
    ),
    sound("decoder_autocast", "The forward runs in bfloat16 autocast.", run(Decoder, autocast_loss), plain),
    faulty(
        "decoder_tiled_kv_heads",
        "One layer tiles its key and value heads where it should interleave them.",
        run(swapped(Decoder, decoder.TiledHeadsAttention, "blocks.1.attn"), padded_loss),
        plain,
        step=1,
        place="blocks.1.attn",
    ),
    faulty(
        "decoder_window_off_by_one",
        "One sliding window is a token too wide, which shows once the sequences outgrow it.",
        run(swapped(Decoder, decoder.InclusiveWindowAttention, "blocks.0.attn"), growing_loss),
        run(Decoder, growing_loss),
        step=3,
        place="blocks.0.attn",
    ),
    faulty(
        "decoder_rms_backward_omits_gain",
        "A norm's input gradient omits the gain, which is harmless only while the gain is one.",
        with_norm(decoder.UnweightedRMSNormKernel, "blocks.1.mlp_norm"),
        plain,
        step=2,
        place="blocks.1.mlp_norm",
    ),
    faulty(
        "decoder_checkpoint_redraws_mask",
        "A checkpoint recomputes its forward with a new dropout mask.",
        with_feed_forward(decoder.RedrawingFeedForward, "blocks.0.mlp"),
        with_dropout,
        step=1,
        place="blocks.0.mlp",
    ),
    faulty(
        "decoder_mean_of_means",
        "Micro-batches with different token counts get equal weight.",
        run(Decoder, equally_weighted_losses),
        plain,
        step=1,
        place=None,
    ),
    faulty(
        "decoder_packing_leaks",
        "The loop passes no document ids, so packed documents attend to each other.",
        run(Decoder, partial(packed_loss, separate=False)),
        plain,
        step=1,
        place=None,
    ),
    faulty(
        "decoder_cap_not_differentiated",
        "The fused loss leaves the soft cap out of its gradient.",
        run(Decoder, partial(chunked_loss, differentiate_cap=False)),
        run(Decoder, capped_loss),
        step=1,
        place=None,
    ),
    faulty(
        "decoder_tie_is_a_copy",
        "The head gets a copy of the embedding and is not tied to it.",
        run(tied_through_data, padded_loss),
        run(partial(Decoder, tied=True), padded_loss),
        step=1,
        place="embed.weight",
    ),
]
