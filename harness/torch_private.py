"""Every private API of torch that the harness uses. A release of torch may move any of them.

Each is looked up on first use, as some take seconds to import.
"""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PATHS = {
    # Watching and rewriting ops.
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "decomposition_table": "torch._decomp:decomposition_table",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "dispatch_dump": "torch._C:_dispatch_dump",
    "dispatch_stack_length": "torch._C:_len_torch_dispatch_stack",
    "pop_dispatch_mode": "torch.utils._python_dispatch:_pop_mode",
    "function_stack_length": "torch._C:_len_torch_function_stack",
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "dispatch_mode_stack": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "get_dispatch_mode": "torch._C:_get_dispatch_mode",
    "DispatchModeKey": "torch._C:_TorchDispatchModeKey",
    "DisableTorchDispatch": "torch._C:_DisableTorchDispatch",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "exclude_dispatch_key": "torch._C:_SetExcludeDispatchKeyGuard",
    "is_unobserved": "torch._C:_is_torch_function_all_disabled",
    "make_subclass": "torch:Tensor._make_subclass",
    "has_storage": "torch._C:_has_storage",
    "module_call": "torch.nn:Module._call_impl",
    # Ops, and the kernels that are registered for them.
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "all_op_names": "torch._C:_dispatch_get_all_op_names",
    "dispatch_dump_table": "torch._C:_dispatch_dump_table",
    "dispatch_key_for_device": "torch._C:_dispatch_key_for_device",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for_key": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "scoped_library": "torch.library:_scoped_library",
    "DispatchKey": "torch._C:DispatchKey",
    "python_kernels": "torch.library:_impls",
    "custom_op_definitions": "torch._library.custom_ops:OPDEFS",
    "ProfilerConfig": "torch._C._profiler:_ExperimentalConfig",
    # Autograd.
    "current_autograd_node": "torch._C:_current_autograd_node",
    "current_graph_task_id": "torch._C:_current_graph_task_id",
    "next_sequence_nr": "torch.autograd:_get_sequence_nr",
    "FunctionBase": "torch.autograd.function:_SingleLevelFunction",
    "set_multithreading_enabled": "torch._C:_set_multithreading_enabled",
    "functorch_is_active": "torch._C:_are_functorch_transforms_active",
    "current_dual_level": "torch.autograd.forward_ad:_current_level",
    "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "disable_autocast": "torch._C:_DisableAutocast",
    "disable_functorch": "torch._C:_DisableFuncTorch",
    "is_checkpoint_valid": "torch.autograd:_is_checkpoint_valid",
    "run_backward": "torch.autograd.graph:_engine_run_backward",
    "keeps_graph": "torch._C._autograd:_get_current_graph_task_keep_graph",
    "set_version_counters": "torch._C._autograd:_unsafe_set_version_counter",
    "CheckpointFunction": "torch.utils.checkpoint:CheckpointFunction",
    "CheckpointHook": "torch.utils.checkpoint:_checkpoint_hook",
    "RecomputationHook": "torch.utils.checkpoint:_recomputation_hook",
    # Global flags. The public switch for determinism also imports the slow compiler.
    "allow_flag_changes": "torch.backends:__allow_nonbracketed_mutation",
    "set_deterministic_algorithms": "torch._C:_set_deterministic_algorithms",
    "get_fp32_precision": "torch._C:_get_fp32_precision_getter",
    "set_fp32_precision": "torch._C:_set_fp32_precision_setter",
    # torch.compile.
    "dynamo_config": "torch._dynamo:config",
    "functorch_config": "torch._functorch.config",
    "compile_context": "torch._guards:CompileContext.try_get",
    "eval_frame": "torch._dynamo.eval_frame",
    "set_eval_frame": "torch._dynamo.eval_frame:_maybe_set_eval_frame",
    "inductor_random": "torch._inductor.inductor_prims:random",
    "lookup_backend": "torch._dynamo:lookup_backend",
    "remove_from_cache": "torch._dynamo.eval_frame:remove_from_cache",
    "register_bytecode_hook": "torch._dynamo.convert_frame:register_bytecode_hook",
    "get_code_state": "torch._dynamo.pgo:get_code_state",
    "BackendCompilerFailed": "torch._dynamo.exc:BackendCompilerFailed",
    "DynamoUnsupported": "torch._dynamo.exc:Unsupported",
    "DynamoUserError": "torch._dynamo.exc:UserError",
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "load_pybinding": "torch._inductor.codecache:CppPythonBindingsCodeCache.load_pybinding",
    "CppCompileError": "torch._inductor.exc:CppCompileError",
    "inductor_cache_dir": "torch._inductor.runtime.runtime_utils:cache_dir",
}


def _heeding_conjugates(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a mode, torch ignores the lazy conjugates that a kernel makes, as that of pinv does."""

    def heeding(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (args and type(args[0]) is torch.Tensor and args[0].dtype.is_complex):
            return dispatch(mode, func, types, args, kwargs)
        keys, exclude = __getattr__("DispatchKey"), __getattr__("exclude_dispatch_key")
        with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
            return dispatch(mode, func, types, args, kwargs)

    return heeding


class Mode(TorchDispatchMode):
    """The base of every dispatch mode."""

    supports_higher_order_operators = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__torch_dispatch__" in vars(cls):
            cls.__torch_dispatch__ = _heeding_conjugates(cls.__torch_dispatch__)  # type: ignore[method-assign]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The guard that this asks for imports the compiler, which takes seconds. Torch 2.10 has none.
        return False


def hidden_from_compiler(dispatch: Callable[..., Any]) -> Any:
    """For the `__torch_dispatch__` of a mode that compiled code runs under. After 2.10, torch does this."""
    return dispatch if hasattr(TorchDispatchMode, "_should_skip_dynamo") else torch._disable_dynamo(dispatch)


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema  # type: ignore[no-any-return]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """`isinstance(tensor, nn.Parameter)` then holds."""
    if type(tensor) is torch.Tensor:
        tensor._is_param = True  # type: ignore[attr-defined]


def memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and all its views."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written to in place."""
    return tensor._version


def custom_op_definition(op: Any) -> list[Any]:
    """The Python functions behind an op that `torch.library.custom_op` made."""
    definition = __getattr__("custom_op_definitions").get(op.name())
    if definition is None:
        return []
    kernels = definition._backend_fns.values()
    return [definition._init_fn, *kernels, definition._setup_context_fn, definition._backward_fn]


def overload_of(definition: torch.library.CustomOpDef) -> Any:
    return definition._opoverload


def run_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The op's kernel for one dispatch key."""
    return op._op_dk(key, *args, **kwargs)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is autograd's zero that has no memory."""
    return tensor._is_zerotensor()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def sequence_nr(node: Any) -> int:
    """Each thread numbers its autograd nodes in the order in which it makes them."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def collectives_so_far(group: Any) -> int:
    """The same on every rank of the group."""
    return int(group._get_sequence_number_for_group())


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """Those of `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)  # type: ignore[attr-defined]


def forward_class(node: Any) -> type:
    """The autograd.Function that a custom node is the backward of."""
    return node._forward_cls  # type: ignore[no-any-return]


def run_engine(outputs: Any, cotangents: Any, retain: bool, create: bool, inputs: Any) -> Any:
    """`torch.autograd.grad` of tuples, with `allow_unused`, and without its checks."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    return run(outputs, cotangents, retain, create, inputs, True, accumulate_grad=False)


def dual_level() -> int:
    return torch.autograd.forward_ad._current_level


@contextmanager
def reentrant_checkpoints_allowed() -> Iterator[None]:
    """For a whole backward inside `torch.autograd.grad`, which torch takes for a part of that."""
    before = torch.autograd._is_checkpoint_valid
    torch.autograd._is_checkpoint_valid = lambda: True
    try:
        yield
    finally:
        torch.autograd._is_checkpoint_valid = before


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError) as error:
        raise ImportError(f"torch {torch.__version__} lacks {PATHS[name]}, which the harness uses") from error
    return globals()[name]
