"""set_value against NumPy's own slice assignment."""

import numpy as np
import pytest
import torch
from harness.catalogue.assignment import slicing
from numpy import s_

from harness import set_value


def random_index(rng, shape):
    index = []
    for size in shape:
        if rng.random() < 0.2:
            index.append(None)
        if rng.random() < 0.2:
            index.append(int(rng.integers(-size, size)))
        else:
            start, end = (None if rng.random() < 0.7 else int(rng.integers(-6, 7)) for _ in range(2))
            index.append(slice(start, end, int(rng.choice([-3, -2, -1, 1, 2]))))
    return tuple(index)


@pytest.mark.parametrize("rank", range(1, 7))
def test_output_and_gradients_match_numpy(rank):
    rng = np.random.default_rng(rank)
    for _ in range(60):
        shape = tuple(rng.integers(1, 5, rank).tolist())
        index, x, g = random_index(rng, shape), rng.normal(size=shape), rng.normal(size=shape)
        value_shape = [size if rng.random() < 0.6 else 1 for size in x[index].shape[rng.integers(2) :]]
        value = rng.normal(size=value_shape)
        expected, to_x, to_value = x.copy(), g.copy(), np.zeros(value.size)
        expected[index], to_x[index] = value, 0
        sources = np.broadcast_to(np.arange(value.size).reshape(value.shape), x[index].shape)
        np.add.at(to_value, sources, g[index])

        inputs = [torch.tensor(each, requires_grad=True) for each in (x, value)]
        result = set_value(*inputs, **slicing(shape, index))
        gradients = torch.autograd.grad(result, inputs, torch.tensor(g))

        np.testing.assert_array_equal(result.detach(), expected, err_msg=str(index))
        np.testing.assert_array_equal(inputs[0].detach(), x)
        np.testing.assert_array_equal(gradients[0], to_x)
        np.testing.assert_allclose(gradients[1], to_value.reshape(value.shape), atol=1e-12)


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"])
def test_scalar_takes_the_dtype_of_x(dtype):
    result = set_value(torch.zeros(4, dtype=getattr(torch, dtype)), 1, [0], [3], [0], [-2])
    assert result.dtype == getattr(torch, dtype)
    assert result.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(("dtype", "value"), [(torch.float64, 0.1), (torch.int64, 2**62 + 1)])
def test_scalar_is_not_rounded_on_its_way(dtype, value):
    assert set_value(torch.zeros(1, dtype=dtype), value, [0], [0], [1], [1]).item() == value


@pytest.mark.parametrize(
    "form",
    [int, lambda n: [n], lambda n: [torch.tensor([n])], lambda n: [torch.tensor(n, dtype=torch.int32)]],
)
def test_bounds_are_ints_or_one_element_tensors(form):
    result = set_value(torch.zeros(5), torch.tensor([1.0, 2.0]), [0], form(4), form(0), form(-2))
    assert result.tolist() == [0, 0, 2, 0, 1]


def test_bounds_may_be_the_limits_of_int64():
    limit = 2**63 - 1
    assert set_value(torch.zeros(3), torch.arange(3), [0], [limit], [-limit], [-1]).tolist() == [2, 1, 0]
    assert set_value(torch.zeros(3), 1, [0], [-limit], [limit], [limit]).tolist() == [1, 0, 0]


def test_leading_axes_of_size_one_are_ignored():
    value = torch.tensor([[[1.0, 2.0]]], requires_grad=True)
    result = set_value(torch.zeros(2, 2), value, [0], [1], [2], [1], decrease_axes=[0])
    result.backward(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert result.tolist() == [[0, 0], [1, 2]]
    assert value.grad.tolist() == [[[3, 4]]]


@pytest.mark.parametrize(("wanted", "gradient"), [(0, [0, 2, 0]), (1, [3, 1])])
def test_either_gradient_may_be_wanted_alone(wanted, gradient):
    inputs = [torch.zeros(3), torch.zeros(2)]
    inputs[wanted].requires_grad_()
    set_value(*inputs, **slicing((3,), s_[::-2])).backward(torch.tensor([1.0, 2.0, 3.0]))
    assert inputs[wanted].grad.tolist() == gradient


def test_value_may_be_x_itself():
    x = torch.arange(4.0)
    assert set_value(x, x, **slicing((4,), s_[::-1])).tolist() == [3, 2, 1, 0]


def test_result_stays_on_the_device_of_x():
    assert set_value(torch.zeros(4, device="meta"), torch.ones(2), [0], [3], [0], [-2]).is_meta


def test_mismatch_names_both_shapes():
    with pytest.raises(ValueError, match=r"\(3, 5\).*\(2, 5\)"):
        set_value(torch.zeros(4, 5), torch.zeros(3, 5), [0], [0], [4], [2])


@pytest.mark.parametrize(
    ("shape", "changed", "error", "message"),
    [
        ((), {}, ValueError, "ranks 1 to 6"),
        ((1,) * 7, {}, ValueError, "ranks 1 to 6"),
        ((4,), {"steps": [0]}, ValueError, "step cannot be 0"),
        ((4,), {"steps": [torch.tensor([0])]}, ValueError, "step cannot be 0"),
        ((4,), {"starts": [0, 1]}, ValueError, "equally long"),
        ((4,), {"starts": [torch.tensor([0, 1])]}, ValueError, "one element"),
        ((4,), {"starts": [0.5]}, TypeError, "float"),
        ((4,), {"axes": [1]}, IndexError, "from -1 to 0"),
        ((4,), {"decrease_axes": [0]}, ValueError, "has 2 elements"),
        ((4,), {"decrease_axes": [0], "starts": [4]}, IndexError, "out of range"),
        ((4,), {"none_axes": [2]}, IndexError, "none_axes"),
        ((4,), {"axes": [0, -1]}, ValueError, "twice"),
    ],
)
def test_bad_arguments_are_refused(shape, changed, error, message):
    with pytest.raises(error, match=message):
        set_value(torch.zeros(shape), 1, **{"axes": [0], "starts": [0], "ends": [2], "steps": [1]} | changed)
