import itertools

import pytest
import torch

from harness import batch_permute, combinations, reference


@pytest.mark.parametrize("r", [1, 2, 3])
@pytest.mark.parametrize("with_replacement", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float64])
def test_combinations_come_in_the_order_of_itertools(r, with_replacement, dtype):
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    result = combinations(torch.tensor([7, 3, 3, 5], dtype=dtype), r, with_replacement)
    assert result.dtype == dtype
    assert result.tolist() == [list(row) for row in choose([7, 3, 3, 5], r)]


@pytest.mark.parametrize(
    ("length", "r", "with_replacement", "shape"),
    [
        (3, 0, False, (0,)),
        (0, 0, True, (0,)),
        (0, 2, False, (0, 2)),
        (0, 3, True, (0, 3)),
        (3, 4, False, (0, 4)),
        (3, 10**12, False, (0, 10**12)),
    ],
)
def test_no_combinations_give_a_gradient_of_zeros(length, r, with_replacement, shape):
    x = torch.ones(length, requires_grad=True)
    result = combinations(x, r, with_replacement)
    result.sum().backward()
    assert result.shape == shape
    assert x.grad.tolist() == [0] * length


@pytest.mark.parametrize("function", [combinations, reference.combinations])
@pytest.mark.parametrize(
    ("shape", "r", "error"), [((), 2, TypeError), ((2, 2), 2, TypeError), (3, -1, ValueError)]
)
def test_combinations_refuse_with_the_stated_class(function, shape, r, error):
    with pytest.raises(error):
        function(torch.ones(shape).numpy(), r=r)


def test_batch_permute_takes_rows_and_sums_their_gradients():
    x = torch.tensor([[1.0], [2.0], [3.0]], requires_grad=True)
    result = batch_permute(torch.tensor([[[1, 2, 0], [0, 2, 1]]]), x)
    result.backward(torch.tensor([1.0, 2, 4, 8, 16, 32]).reshape(1, 2, 3, 1))
    assert result.tolist() == [[[[2], [3], [1]], [[1], [3], [2]]]]
    assert x.grad.tolist() == [[4 + 8], [1 + 32], [2 + 16]]


def test_batch_permute_does_not_count_in_half_precision():
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    batch_permute(torch.tensor([1, 0]).expand(1024, 2), x).sum().backward()
    assert x.grad.tolist() == [1024, 1024]


def test_batch_permute_refuses_a_perm_that_does_not_fit():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(4,\)"):
        batch_permute(torch.zeros(2, 3, dtype=torch.int64), torch.zeros(4))
    with pytest.raises(TypeError, match="integers"):
        batch_permute(torch.tensor([1.0, 0.0]), torch.zeros(2))
