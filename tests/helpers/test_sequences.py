from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness import (
    Ragged,
    pad_sequences,
    prepare_input_sequence,
    sequence_pad,
    sequence_pool,
    sequence_reverse,
    sequence_softmax,
    sequence_unpad,
)

LENGTHS = [0, 3, 0, 1, 4, 0]
POOLS = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


@pytest.fixture
def x():
    data = np.random.default_rng(0).normal(size=(sum(LENGTHS), 2))
    return Ragged(torch.tensor(data, requires_grad=True), [LENGTHS])


def assert_same_with_gradient(actual, expected, x):
    g = torch.arange(1.0, expected.numel() + 1, dtype=expected.dtype).reshape(expected.shape)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, x.data, g) for each in (actual, expected)))


@pytest.mark.parametrize("pool_type", POOLS)
def test_pool_matches_a_loop(x, pool_type):
    blank = x.data.new_full([2], -1.5)
    expected = [POOLS[pool_type](rows) if len(rows) else blank for rows in x.data.split(LENGTHS)]
    assert_same_with_gradient(sequence_pool(x, pool_type, -1.5), torch.stack(expected), x)


def test_pool_keeps_the_outer_levels():
    result = sequence_pool(Ragged(torch.arange(5), [[2, 1], [2, 0, 3]]), "sum")
    assert (result.data.tolist(), result.recursive_sequence_lengths()) == ([1, 0, 9], [[2, 1]])


@pytest.mark.parametrize(("function", "method"), [(sequence_softmax, "softmax"), (sequence_reverse, "flip")])
def test_row_by_row_functions_match_a_loop(x, function, method):
    result = function(x)
    assert result.lod() == x.lod()
    assert_same_with_gradient(
        result.data, torch.cat([getattr(s, method)(0) for s in x.data.split(LENGTHS)]), x
    )


def test_pad_matches_torch_and_unpad_undoes_it(x):
    padded, lengths = sequence_pad(x, pad_value=-7)
    assert_same_with_gradient(padded, torch.nn.utils.rnn.pad_sequence(x.data.split(LENGTHS), True, -7), x)
    assert lengths.tolist() == LENGTHS
    restored = sequence_unpad(*sequence_pad(x, maxlen=6))
    assert restored.lod() == x.lod()
    assert_same_with_gradient(restored.data, x.data, x)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: sequence_pool(x, "median"), ValueError, "sum, mean, max, first, last"),
        (lambda x: sequence_pad(x, maxlen=3), ValueError, "longest sequence has 4"),
        (lambda x: sequence_reverse(x.data), TypeError, "expected a Ragged"),
        (lambda x: sequence_reverse(x.with_data(x.data[1:])), ValueError, "sums to 8 rows"),
        (lambda x: sequence_softmax(x.with_data(x.data.long())), TypeError, "floating"),
        (lambda x: sequence_unpad(torch.zeros(2, 3), [1, 4]), ValueError, "do not fit"),
        (lambda x: pad_sequences([[1], 2]), TypeError, "item 1"),
        (lambda x: pad_sequences([x.data, x.data.T]), ValueError, "different shapes"),
        (lambda x: prepare_input_sequence("text", list), TypeError, "not one string"),
    ],
)
def test_misuse_is_named(x, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(x)


@pytest.mark.parametrize("make", [list, torch.IntTensor, lambda ids: np.array(ids, np.uint8)])
def test_batch_is_padded_longest_first_and_stably(make):
    padded, lengths = pad_sequences([make(ids) for ids in ([1], [2, 3], [], [4], [5, 6])])
    assert (padded.dtype, lengths.dtype) == (torch.int64, torch.int64)
    assert padded.tolist() == [[2, 3], [5, 6], [1, 0], [4, 0], [0, 0]]
    assert lengths.tolist() == [2, 2, 1, 1, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_floating_batch_keeps_its_dtype_and_is_differentiable(dtype):
    batch = [torch.ones(length, dtype=dtype, requires_grad=True) for length in (1, 0, 2)]
    padded, _ = pad_sequences(batch)
    padded.backward(torch.tensor([[1, 2], [3, 4], [5, 6]], dtype=dtype))
    assert padded.dtype == dtype
    assert [each.grad.tolist() for each in batch] == [[3], [], [1, 2]]


def test_empty_tensor_does_not_make_ids_floating():
    assert pad_sequences([torch.tensor([]), torch.tensor([2**40 + 1])])[0].tolist() == [[2**40 + 1], [0]]


@pytest.mark.parametrize("batch", [[], [[], []]])
def test_nothing_to_pad(batch):
    padded, lengths = pad_sequences(batch)
    assert (padded.shape, padded.dtype, lengths.tolist()) == ((len(batch), 0), torch.int64, [0] * len(batch))


def ids_of(text):
    return [ord(letter) - 96 for letter in text]


@pytest.mark.parametrize("processor", [ids_of, SimpleNamespace(encode_text=ids_of)])
def test_texts_become_padded_ids(processor):
    padded, lengths = prepare_input_sequence(["b", "", "cab"], processor)
    assert (padded.tolist(), lengths.tolist()) == ([[3, 1, 2], [2, 0, 0], [0, 0, 0]], [3, 1, 0])
