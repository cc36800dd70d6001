import numpy as np

from harness import Case, Invalid, normal, uniform, with_value
from harness.reference import state_spaces as ops

from ._aligned import fast
from ._catalogue import cases

# Past the chunks of 16, 32 and 64 that kernels cut a sequence into, and for two of them into a third one.
LONG = 67
WIDE_AND_BFLOAT16 = ("float32", "bfloat16")


def scan(batch, channels, size, length, groups=(), step=0.8, rate=2.0):
    u, delta = normal(batch, channels, length), uniform(batch, channels, length, low=step / 8, high=step)
    return (
        u,
        delta,
        uniform(channels, size, low=-rate, high=-rate / 8),
        *[normal(batch, *groups, size, length)] * 2,
    )


def mamba(kind, batch, channels, size, length):
    """With all that a Mamba layer passes."""
    u, _, A, B, C = scan(batch, channels, size, length)
    return kind(u, u, A, B, C, normal(channels), u, normal(channels, mean=-1), delta_softplus=True)


selective_scan_cases = cases(
    ops.selective_scan,
    plain=Case(*scan(2, 3, 4, 5)),
    whole_layer=mamba(Case, 2, 3, 2, 4),
    # The state decays slowly, so that what one chunk hands to the next still matters at the end.
    across_chunks=Case(*scan(1, 2, 2, LONG, rate=0.05), return_last_state=True).only(*WIDE_AND_BFLOAT16),
    last_state=Case(*scan(2, 2, 3, 4), D=normal(2), return_last_state=True),
    groups=Case(*scan(1, 6, 2, 3, groups=(2,))),
    model_like=mamba(fast, 1, 16, 16, 16),
    # A kernel that divides by a running product of decays divides by zero.
    fast_decay=Case(*scan(1, 2, 3, 9, step=4, rate=30)),
    one_step=Case(*scan(2, 3, 2, 1)),
    length_mismatch=Invalid(*scan(1, 2, 3, 4)[:3], *scan(1, 2, 3, 5)[3:]),
)

causal_conv1d_cases = cases(
    ops.causal_conv1d,
    plain=Case(normal(2, 3, 7), normal(3, 4), normal(3)),
    silu=Case(normal(2, 3, 5), normal(3, 3), normal(3), activation="silu"),
    partial_block=Case(normal(1, 2, 1031), normal(2, 2)),
    model_like=fast(normal(1, 64, 32), normal(64, 4, std=0.5), normal(64), activation="silu"),
    shorter_than_the_filter=Case(normal(2, 3, 2), normal(3, 4)),
    channel_mismatch=Invalid(normal(1, 3, 5), normal(2, 4)),
    unknown_activation=Invalid(normal(1, 2, 5), normal(2, 4), activation="tanh"),
)


def unit_rows(*shape):
    return normal(*shape).map(lambda array: array / np.linalg.norm(array, axis=-1, keepdims=True))


def linear_attention_cases(op, gates):
    """`gates(log_decays, shape)` gives the arguments after v; `log_decays(*shape)` draws them."""

    def tensors(batch, length, heads, width, value_width=None, rate=1.0, log_decays=None):
        shape = batch, length, heads, width
        log_decays = log_decays or (lambda *shape: uniform(*shape, low=-rate, high=-rate / 16))
        return (
            normal(*shape),
            unit_rows(*shape),
            normal(*shape[:3], value_width or width),
            *gates(log_decays, shape),
        )

    def reset(*shape):
        return with_value(uniform(*shape, low=-0.5, high=0), -120.0, np.s_[:, 2])

    return cases(
        op,
        plain=Case(*tensors(2, 4, 2, 3, 5)),
        carried_state=Case(
            *tensors(2, 3, 2, 4), scale=0.9, initial_state=normal(2, 2, 4, 4), output_final_state=True
        ),
        across_chunks=Case(*tensors(1, LONG, 1, 4, rate=0.02), output_final_state=True).only(
            *WIDE_AND_BFLOAT16
        ),
        head_64=fast(*tensors(1, 16, 1, 64, rate=0.2)),
        head_128=fast(*tensors(1, 4, 1, 128, rate=0.2)),
        # The reciprocal of this decay, which a chunked kernel may form, overflows float32.
        state_reset=Case(*tensors(1, 5, 2, 3, log_decays=reset)),
        one_step=Case(*tensors(2, 1, 2, 3), initial_state=normal(2, 2, 3, 3)),
        length_mismatch=Invalid(*tensors(1, 4, 2, 3)[:2], *tensors(1, 5, 2, 3)[2:]),
    )


gated_linear_attention_cases = linear_attention_cases(
    ops.gated_linear_attention, lambda log_decays, shape: [log_decays(*shape)]
)
gated_delta_rule_cases = linear_attention_cases(
    ops.gated_delta_rule, lambda log_decays, shape: [log_decays(*shape[:3]), uniform(*shape[:3], low=0.1)]
)
