"""Labels for the sequence, relational and science modules."""

from . import examples, relational, science, sequence
from .entry import modules

DOMAINS = [
    *modules(
        examples.signal(4, 9),
        (
            sequence.TapCausalConv,
            False,
            "It sums one matrix product per tap, and takes the next context from the joined signal.",
        ),
        (
            sequence.StreamCausalConv,
            True,
            "A chunk shorter than the context replaces the older context with zeros.",
        ),
    ),
    *modules(
        examples.padded(5),
        (
            sequence.HoistedGru,
            False,
            "Input projections are hoisted out of the loop, and only unfinished sequences are stepped.",
        ),
        (
            sequence.PackedGru,
            True,
            (
                "The sort is applied again instead of inverted, which misorders batches whose sort is not "
                "its own inverse."
            ),
        ),
    ),
    *modules(
        examples.features(2, 8, 6),
        (
            sequence.CumulativeRecurrence,
            True,
            (
                "The cumulative decay falls below its clamp on long sequences, after which the state fades "
                "to zero."
            ),
        ),
        (
            sequence.ScanRecurrence,
            False,
            "The doubling scan composes the affine steps without division, for any length.",
        ),
    ),
    *modules(
        examples.signal(3, 10),
        (
            sequence.WinogradFirFilter,
            False,
            ("The filter is split into groups of three taps, each applied with Winograd's F(2, 3) identity."),
        ),
        (
            sequence.FftFirFilter,
            True,
            (
                "The FFT size leaves no room for the filter's tail, so lengths at or just under a power of "
                "two wrap around."
            ),
        ),
    ),
    *modules(
        examples.padded(6),
        (
            sequence.BatchedStatsPool,
            True,
            ("Padding is masked after the softmax, so the weights of a short utterance do not sum to one."),
        ),
        (
            sequence.RaggedStatsPool,
            False,
            "Each utterance is cut to its length before the softmax and the centred variance.",
        ),
    ),
    *modules(
        examples.features(2, 9, 4),
        (sequence.CountingQuantizer, True, "The usage statistics are also updated in evaluation mode."),
        (
            sequence.TiledQuantizer,
            False,
            "The search is tiled over rows, and usage is updated once per call and only in training.",
        ),
    ),
    *modules(
        examples.graph,
        (
            relational.ScatterGraphConv,
            True,
            "Degrees count outgoing edges instead of incoming ones, which is wrong on directed graphs.",
        ),
        (
            relational.PrescaledGraphConv,
            False,
            (
                "It projects first, scales nodes by in-degree on both sides of the scatter and adds the "
                "bias last."
            ),
        ),
        (
            relational.SegmentGraphAttention,
            False,
            (
                "The edge softmax is shifted by each node's own maximum, and self loops keep every segment "
                "nonempty."
            ),
        ),
        (
            relational.EdgeGraphAttention,
            True,
            (
                "One global maximum shifts all scores, so nodes with much lower scores fall under the "
                "epsilon and vanish."
            ),
        ),
    ),
    *modules(
        examples.histories,
        (
            relational.MultihotHistory,
            True,
            (
                "The scatter overwrites instead of adding, so a repeated item is summed once but counted "
                "each time."
            ),
        ),
        (
            relational.BagHistory,
            False,
            "Padding is removed before a ragged embedding bag, which gives zero for an empty history.",
        ),
    ),
    *modules(
        examples.fields,
        (
            relational.GramInteraction,
            True,
            (
                "The upper triangle lists the pairs in another order than the lower triangle that the "
                "weights expect."
            ),
        ),
        (
            relational.BilinearInteraction,
            False,
            (
                "The weights are scattered into strictly lower-triangular bilinear forms in the reference's "
                "order."
            ),
        ),
    ),
    *modules(
        examples.pairs,
        (
            relational.RingContrastive,
            False,
            ("Row losses are taken per block, and column normalizers are merged across blocks in log space."),
        ),
        (
            relational.DiagonalContrastive,
            True,
            "The learned temperature is read with item(), so it gets no gradient.",
        ),
    ),
    *modules(
        examples.atoms,
        (
            science.ListedPairEnergy,
            True,
            ("Displacements are wrapped by one box length at most, which fails for unwrapped coordinates."),
        ),
        (science.TiledPairEnergy, False, "Row tiles cover each pair once, with the full minimum-image rule."),
    ),
    *modules(
        examples.signal(3, 12),
        (
            science.RealFourier,
            False,
            "The truncated real DFT counts each mode twice, except the constant and Nyquist modes.",
        ),
    ),
    *modules(
        examples.signal(4, 6),
        (
            science.PointwiseCoupling,
            True,
            "The log determinant of the mixing matrix is not multiplied by the number of positions.",
        ),
        (
            science.FactoredCoupling,
            False,
            "The log determinant comes from the LU diagonal, and is counted once per position.",
        ),
    ),
    *modules(
        examples.observations,
        (
            science.LogsigmoidPolicy,
            False,
            "The log derivative of tanh is a sum of two log-sigmoids, which is stable at any magnitude.",
        ),
        (
            science.JacobianPolicy,
            True,
            (
                "The epsilon in the tanh correction caps the log density and removes its gradient for "
                "saturated actions."
            ),
        ),
    ),
    *modules(
        examples.patients,
        (
            science.SortedCox,
            True,
            "Patients with tied times get different risk sets, against Breslow's rule.",
        ),
        (
            science.RankedCox,
            False,
            ("Suffix sums are read at the first of any tied times, so tied patients share their risk set."),
        ),
    ),
    *modules(
        examples.features(2, 5, 6),
        (
            science.FusedFakeQuant,
            True,
            "The straight-through gradient also passes through inputs that were clipped.",
        ),
    ),
    *modules(
        examples.features(3, 7),
        (
            science.TableSpline,
            False,
            ("A table of heights and slopes gives the same line in the same cell, including at the knots."),
        ),
    ),
]
