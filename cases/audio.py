import numpy as np

from harness import Case, Invalid, constant, indices, nonzero, normal, positive, real, values
from harness.reference.audio import istft, rnnt_loss, snake, stft

from ._aligned import fast
from ._catalogue import cases
from ._moving import at

HANN = real(constant(values(np.hanning(17)[:-1])))

stft_cases = cases(
    stft,
    windowed=Case(normal(2, 21), n_fft=8, hop_length=3, window=positive(8)),
    short_window=Case(normal(19), n_fft=8, win_length=5, window=positive(5), normalized=True),
    partial_block=Case(normal(1031), n_fft=16, hop_length=8, window=HANN),
    not_centred=Case(normal(2, 20), n_fft=7, hop_length=2, center=False),
    zero_padded=Case(normal(2, 12), n_fft=8, win_length=6, pad_mode="constant"),
    two_sided=Case(normal(2, 12), n_fft=6, hop_length=2, onesided=False),
    gaps_between_frames=Case(normal(23), n_fft=4, hop_length=6),
    too_short=Invalid(normal(5), n_fft=8, center=False),
    window_too_long=Invalid(normal(20), n_fft=8, window=positive(9)),
)

istft_cases = cases(
    istft,
    windowed=Case(normal(2, 5, 6), n_fft=8, hop_length=3, window=real(positive(8))),
    short_window=Case(normal(5, 7), n_fft=8, win_length=5, window=real(positive(5)), normalized=True),
    partial_block=Case(normal(9, 131), n_fft=16, hop_length=8, window=HANN),
    not_centred=Case(normal(2, 4, 5), n_fft=7, hop_length=2, center=False),
    trimmed=Case(normal(2, 5, 6), n_fft=8, win_length=6, length=7),
    into_the_last_frame=Case(normal(5, 4), n_fft=8, length=9),
    uncovered_sample=Invalid(normal(9, 4), n_fft=16, window=HANN, center=False),
    other_frequencies=Invalid(normal(4, 6), n_fft=8),
)


def periodic(*shape, std=1.0):
    return normal(*shape, std=std), nonzero(shape[1]), positive(shape[1])


snake_cases = cases(
    snake,
    batch=Case(*periodic(2, 3, 7)),
    partial_block=Case(*periodic(1, 2, 1031)),
    many_periods=Case(*periodic(2, 3, 7, std=20)),
    near_zero=Case(*periodic(2, 3, 7, std=1e-2)),
    no_samples=Case(*periodic(2, 3, 0)),
    aligned=fast(*periodic(1, 16, 128)),
    channels_last=Invalid(normal(2, 7, 3), positive(3), positive(3)),
)


def transcripts(frames, labels, classes=4, std=1.0, low=1):
    """The labels start at `low`, which leaves the first class or the last for the blank."""
    targets = indices(len(frames), max(labels), low=low, high=classes - 1 + low, dtype="int32")
    logits = normal(len(frames), max(frames), max(labels) + 1, classes, std=std)
    return logits, targets, at(frames, "int32"), at(labels, "int32")


rnnt_loss_cases = cases(
    rnnt_loss,
    padded=Case(*transcripts([4, 2, 3], [2, 3, 1])),
    blank_last=Case(*transcripts([3, 4], [2, 2], low=0), blank=3, reduction="none"),
    partial_block=Case(*transcripts([3], [2], classes=131), reduction="sum"),
    no_labels=Case(*transcripts([3, 2], [0, 1]), reduction="none"),
    one_frame=Case(*transcripts([1], [3])),
    long=Case(*transcripts([19], [5], classes=3)),
    confident=Case(*transcripts([4], [2], std=40)),
    too_many_frames=Invalid(*transcripts([3], [2])[:2], at([4]), at([2])),
)
