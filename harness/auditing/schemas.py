"""What an op's schema says about a call of it: its arguments by name, what it overwrites, what it gives."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from harness import torch_private
from harness.backends.torch_arrays import dtype_name
from harness.model.objects import deeper

# A call's arguments by their names in the schema, in its order. Tensors may be arrays.
Given = dict[str, Any]

# They compute nothing: they allocate, relabel memory, or answer a question.
_IDLE = re.compile(
    r"(new_)?empty.*|_unsafe_view|_unsafe_split|unsafe_split.*|_local_scalar_dense|set_?|resize_(as_)?"
    r"|record_stream|_?pin_memory|is_.*|sym_.*|_?assert.*|_linalg_check_errors|_efficientzerotensor"
    r"|_fused_sdp_choice|_has_.*|equal|allclose|promote_types|result_type|can_cast"
    r"|_use_.*_ctc_loss|_cudnn_rnn_flatten_weight|_cudnn_init_dropout_state"
)
_ALLOCATING = re.compile(r"(new_)?empty.*")
_WAITING = frozenset("barrier monitored_barrier wait_tensor wrap_tensor_autograd check_for_nan".split())
# Their `self` is overwritten and never read, so it may hold anything.
_FILLING = frozenset("copy fill zero bernoulli normal uniform random exponential".split())
_BATCH_NORMS = frozenset(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_gather_stats "
    "batch_norm_gather_stats_with_counts".split()
)
# The attention kernels that take [batch, length, heads, width].
HEADS_LAST = ("flash_attention", "efficient_attention")
_ADDING_PRODUCTS = frozenset("addmm addmv addbmm baddbmm".split())
# They say where and how the result is stored, or how fast, and not what it is.
_STORAGE = frozenset(
    "dtype out_dtype layout device pin_memory memory_format non_blocking half_to_float sparse sparse_grad "
    "unsafe generator".split()
)
_LISTWISE = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


class Schema:
    def __init__(self, op: Any) -> None:
        self.op = op
        schema = torch_private.schema_of(op)
        name = schema.name.partition("::")[2]
        self.label = f"{op.namespace}.{name}"
        # The name that its in-place, `out=` and `foreach` forms share.
        self.base: str = name.removeprefix("_foreach_").strip("_")
        self.listwise: bool = op.namespace == "aten" and name.startswith(_LISTWISE)
        self.attention = self.base.startswith(("scaled_dot_product", "cudnn_attention", *HEADS_LAST))
        self.names = [argument.name for argument in schema.arguments]
        self.positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
        self.defaults = {arg.name: arg.default_value for arg in schema.arguments if arg.has_default_value()}
        self.outs = [argument.name for argument in schema.arguments if argument.is_out]
        self.written = [argument.name for argument in schema.arguments if argument.is_write]
        if self.base in _BATCH_NORMS and not self.outs:
            # Their schemas do not admit it.
            self.written += ["running_mean", "running_var"]
        only_shape = self.base in _FILLING or self.base.endswith("_like") or self.base.startswith("new_")
        self.unread = [*self.outs, "self"] if only_shape else self.outs
        self._fresh = [result.alias_info is None for result in schema.returns]
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.collective: bool = "c10d" in op.namespace or op.namespace == "symm_mem"
        self.allocates = op.namespace == "aten" and bool(_ALLOCATING.fullmatch(name))
        self.idle = (
            op.is_view
            or torch.Tag.inplace_view in op.tags
            or op.namespace in ("profiler", "prim")
            or (self.collective and self.base in _WAITING)
            or (op.namespace == "aten" and bool(_IDLE.fullmatch(name)))
        )

    def ignored(self, given: Given) -> list[str]:
        """The arguments whose values this call does not read."""
        if self.base in _ADDING_PRODUCTS and given.get("beta") == 0:
            return [*self.unread, "self"]
        return [*self.unread, "momentum_buffer_list"] if given.get("is_first_step") else self.unread

    def read(self, given: Given) -> list[Any]:
        return [value for name, value in given.items() if name not in self.unread]

    def overwritten(self, given: Given) -> list[Any]:
        return [given.get(name) for name in self.written]

    def given(self, args: Any, kwargs: Any) -> Given:
        return dict(zip(self.names, args)) | kwargs

    def arguments(self, given: Given) -> Given:
        """Those that decide the result, with their defaults. A listwise call has lists of one."""
        left_out = {*_STORAGE, *self.outs}
        kept: Given = {name: value for name, value in (self.defaults | given).items() if name not in left_out}
        return kept | {name: next(iter(kept[name]), None) for name in self.lists(kept)}

    def arranged(self, given: Given) -> tuple[list[Any], Given]:
        args = [given[name] for name in self.positional if name in given]
        return args, {name: value for name, value in given.items() if name not in self.positional}

    def results(self, given: Given, returned: Any) -> list[Any]:
        """All that a call gave, flat: what it returned, then what it overwrote. None keeps its place."""
        values = returned if len(self._fresh) > 1 else [returned]
        fresh = [value for value, is_fresh in zip(values, self._fresh) if is_fresh]
        return flat([fresh, self.overwritten(given)])

    def run(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        return self.results(self.given(args, kwargs), kernel(*args, **kwargs))

    def compared(self, given: Given, results: list[Any]) -> list[int]:
        """The positions of the results that have a meaning of their own, unlike a workspace or a seed."""
        base, positions = self.base, list(range(len(results)))
        if mask := given.get("output_mask") or given.get("grad_input_mask"):
            # The last flag of an RNN is for all its weights.
            positions = [at for at in positions if mask[min(at, len(mask) - 1)]]
        elif base == "batch_norm_backward_reduce":
            positions = [at for at in positions if given[("input_g", "input_g", "weight_g", "bias_g")[at]]]
        elif self.attention and not base.endswith("backward"):
            positions = [0]
        elif base == "efficient_attention_backward" and not given["bias_requires_grad"]:
            positions = [0, 1, 2]
        elif base == "cudnn_rnn":
            positions = [0, 1] if given["cx"] is None else [0, 1, 2]
        elif base == "mkldnn_rnn_layer":
            positions = [0, 1, 2]
        elif base == "mkldnn_rnn_layer_backward" and not given["has_biases"]:
            positions = [0, 1, 2, 5, 6]
        elif "batch_norm" in base and "backward" not in base and "stats" not in base:
            training = given.get("training", base.endswith("with_update"))
            statistics = positions[len(self._fresh) :]
            positions = [0, 1, 2, *statistics] if training else [0]
        elif base in ("log_sigmoid_forward", "embedding_bag", "embedding_bag_forward_only", "ctc_loss") or (
            base.startswith("nll_loss") and base.endswith("forward") and given["reduction"] == 0
        ):
            positions = [0]
        return [at for at in positions if torch.is_tensor(results[at])]

    def lists(self, given: Given) -> list[str]:
        """The arguments of a listwise call that have an item for each tensor."""
        if not self.listwise:
            return []
        return [name for name, value in given.items() if isinstance(value, list | tuple) or name == "scalars"]

    def elements(self, given: Given) -> list[Given]:
        """A listwise call as one call for each tensor of its lists. Any other call stays whole."""
        lists = self.lists(given)
        count = len(given[lists[0]]) if lists else 1
        return [given | {name: given[name][at : at + 1] for name in lists} for at in range(count)]

    def allowed_precision(self, given: Given, device: torch.device | str) -> str | None:
        """What a call with some float32 result may compute in. For a product, the user's own flags say."""
        base = self.base
        if "rnn" in base and "input" in given and given["input"].element_size() == 2:
            # Its state goes from step to step in the input's dtype, whatever that of its gradients.
            return dtype_name(given["input"].dtype)
        cotangent = given.get("grad_out", given.get("grad_output"))
        if isinstance(cotangent, torch.Tensor) and cotangent.element_size() == 2:
            # As in `check`, a gradient is no finer than the cotangent that it comes from.
            return dtype_name(cotangent.dtype)
        if given.get("allow_tf32"):
            return "tf32"
        if "convolution" in base or "rnn" in base:
            return _flagged_precision("conv" if "convolution" in base else "rnn", device)
        is_product = base.endswith(("mm", "mv")) or self.attention
        return _flagged_precision("matmul", device) if is_product else None


def _flagged_precision(kind: str, device: torch.device | str) -> str | None:
    device = torch.device(device)
    backends: Any = torch.backends
    flags = getattr(backends.mkldnn, kind, None) if device.type in ("cpu", "xpu") else None
    if device.type == "cuda":
        legacy = backends.cuda.matmul if kind == "matmul" else backends.cudnn
        flags = legacy if kind == "matmul" else getattr(legacy, kind, None)
        if getattr(flags, "fp32_precision", None) is None:
            return "tf32" if legacy.allow_tf32 else None
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(getattr(flags, "fp32_precision", ""))


schema_of = cache(Schema)


def flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flat(item)]
    return [value]


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, deeper(depth))


def signature(value: Any) -> Any:
    """What may choose a kernel's code path. A float is left out, since a step size differs at every step."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return value.layout
        return value.dtype, value.shape, value.stride(), value.device
    if isinstance(value, list | tuple | dict):
        return tuple(map(signature, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, int | str | torch.dtype | torch.device) else type(value)
