import numpy as np
import pytest
import torch

from harness import Ragged, create_lod_tensor, create_random_int_lodtensor


@pytest.mark.parametrize(
    ("lengths", "offsets"), [([[2, 3]], [[0, 2, 5]]), ([[2, 1], [2, 0, 3]], [[0, 2, 3], [0, 2, 2, 5]])]
)
@pytest.mark.parametrize("make", [np.array, torch.tensor, lambda rows: Ragged(torch.tensor(rows), [[5]])])
def test_lengths_become_offsets(make, lengths, offsets):
    rows = [[n, -n] for n in range(5)]
    result = create_lod_tensor(make(rows), lengths, "cpu")
    assert torch.equal(result.data, torch.tensor(rows))
    assert result.recursive_sequence_lengths() == lengths
    assert result.lod() == offsets


def test_list_of_sequences_gains_a_trailing_axis():
    result = create_lod_tensor([[1, 2], [], [3, 4, 5]], [[2, 1], [2, 0, 3]], torch.device("cpu"))
    assert result.data.dtype == torch.int64
    assert result.data.tolist() == [[1], [2], [3], [4], [5]]


def test_data_goes_to_its_place_with_its_dtype_and_graph():
    assert create_lod_tensor(np.zeros(2), [[2]], "meta").data.is_meta
    assert create_lod_tensor(np.zeros(2)[::-1], [[2]], "cpu").data.dtype == torch.float64
    assert create_lod_tensor(torch.zeros(2, requires_grad=True), [[2]], "cpu").data.requires_grad


def test_lengths_are_not_shared_with_the_caller():
    lengths = [[2, 3]]
    result = create_lod_tensor(np.zeros(5), lengths, "cpu")
    lengths[0][0] = result.recursive_sequence_lengths()[0][1] = 9
    assert result.recursive_sequence_lengths() == [[2, 3]]


@pytest.mark.parametrize(
    ("data", "lengths", "message"),
    [
        (np.zeros(5), [[2, 2]], "sums to 4 rows"),
        (np.zeros(()), [[1]], r"shape \(\)"),
        (np.zeros(5), [[2, 2], [2, 0, 3]], "level 0 sums to 4, but level 1 has 3"),
        (np.zeros(5), [[6, -1]], "negative"),
        (np.zeros(5), [], "at least one level"),
        (np.zeros(5), [2, 3], "per level"),
        (np.zeros(5), [[2.5, 2.5]], "integers"),
        ([[1, 2, 3], [4, 5]], [[2, 3]], r"lengths \[3, 2\], not \[2, 3\]"),
    ],
)
def test_lengths_that_do_not_fit_are_a_value_error(data, lengths, message):
    with pytest.raises(ValueError, match=message):
        create_lod_tensor(data, lengths, "cpu")


@pytest.mark.parametrize("data", ["ab", None, 2, {0: 1, 1: 2}, [1, 2], ["a", "b"]])
def test_other_data_is_a_type_error(data):
    with pytest.raises(TypeError):
        create_lod_tensor(data, [[1, 1]], "cpu")


def test_random_integers_include_both_ends():
    result = create_random_int_lodtensor([[2], [40, 60]], [2, 3], "cpu", -1, 1)
    assert (result.data.dtype, result.data.shape) == (torch.int64, (100, 2, 3))
    assert result.data.unique().tolist() == [-1, 0, 1]
    assert result.lod() == [[0, 2], [0, 40, 100]]
    assert create_random_int_lodtensor([[2]], [], "cpu", 7, 7).data.tolist() == [7, 7]
    with pytest.raises(ValueError, match="above high"):
        create_random_int_lodtensor([[2]], [1], "cpu", 1, 0)
