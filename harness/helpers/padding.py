"""Padding a batch of sequences, longest first."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from harness.helpers.sequences import sequence_pad
from harness.helpers.tensors import join_sequences, lengths_of
from harness.model.ragged import Ragged

if TYPE_CHECKING:
    from torch import Tensor


def pad_sequences(batch: Iterable[Any]) -> tuple["Tensor", "Tensor"]:
    """`(padded, lengths)`: rows longest first, equal lengths in their given order, zero-padded on the right.

    Integer input gives int64. Floating input keeps its dtype and is differentiable.
    """
    sequences = list(batch)
    lengths = lengths_of(sequences)
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    data = join_sequences([sequences[position] for position in order])
    if not (data.is_floating_point() or data.is_complex()):
        data = data.long()
    return sequence_pad(Ragged(data, [[lengths[position] for position in order]]))


def prepare_input_sequence(
    texts: Iterable[str], text_processor: Callable[[str], Any]
) -> tuple["Tensor", "Tensor"]:
    """`pad_sequences` of the ids that `text_processor`, or its `encode_text`, gives for each text."""
    if isinstance(texts, str):
        raise TypeError("texts must be a list of strings, not one string")
    # Tacotron-style processors are objects with this method.
    encode = getattr(text_processor, "encode_text", text_processor)
    return pad_sequences([encode(text) for text in texts])
