"""An array on a device gives what NumPy gives."""

import numpy as np
import pytest
import torch

from harness.backends.device_array import DeviceArray
from harness.model.call import Call
from harness.variants.contract import contract_of
from tests.devices.on_device.structured import STRUCTURED


def traits_of(array):
    return contract_of(Call("op", (), {}, [array], ("x",), ())).traits[0]


@pytest.mark.parametrize("name", STRUCTURED)
def test_it_shows_the_same_traits(device, name):
    torch.manual_seed(0)
    tensor = STRUCTURED[name](256)
    assert traits_of(DeviceArray(tensor.to(device))) == traits_of(tensor.numpy()) != ()


@pytest.mark.parametrize("name", STRUCTURED)
def test_and_the_same_once_its_last_element_is_spoiled(device, name):
    torch.manual_seed(0)
    tensor = STRUCTURED[name](256)
    tensor.view(-1)[-1] = not tensor.view(-1)[-1] if tensor.dtype == torch.bool else -77
    assert traits_of(DeviceArray(tensor.to(device))) == traits_of(tensor.numpy())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.sort(x, None),
        lambda x: np.sort(x, 0),
        lambda x: np.diff(x[0], prepend=[0]),
        lambda x: np.count_nonzero(x > 0, -1),
        lambda x: x.max(initial=9),
        # These take arguments that only NumPy has.
        lambda x: np.round(x, 1),
        lambda x: np.diff(x, 2),
        lambda x: np.where(x > 0),
        lambda x: np.concatenate([x, x], 1),
    ],
)
def test_a_function_gives_what_numpy_gives(device, call):
    x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    np.testing.assert_array_equal(np.asarray(call(DeviceArray(x.to(device)))), call(x.numpy()))
