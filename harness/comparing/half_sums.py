"""PyTorch's own backward kernels that sum in half precision. A run is not blamed for their error."""

from typing import Any

import torch

from harness.comparing.masters import is_narrow
from harness.model import allowances
from harness.oracles.op_log import is_stock, tensors_in
from harness.oracles.tape import is_plain, map_nested

_SUMMING = frozenset(
    """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward index_add scatter_add
    embedding_dense_backward _embedding_bag_backward index_put _index_put_impl""".split()
)


def in_float32(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the op gives in float32, if it is one of those. It is to be called before the op itself."""
    if name not in _SUMMING or not (is_stock(func) and is_narrow(args[0]) and allowances.STOCK_HALF_SUM):
        return None
    if not all(map(is_plain, tensors_in(args))):
        return None
    return func(
        *map_nested(lambda x: x.float() if torch.is_tensor(x) and is_narrow(x) else x, args), **kwargs
    )


def overwrite(result: Any, wide: Any) -> None:
    for own, better in zip(tensors_in(result), tensors_in(wide)):
        if is_plain(own):
            own.copy_(better)
