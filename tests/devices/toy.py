"""A stand-in for a GPU: the torch device "toy", which runs the CPU's kernels and behaves as CUDA does.

- Its memory is separate. Mixing it with CPU tensors raises, and `state` counts the bytes moved each way.
- An index out of range is a device-side assert: it surfaces at the next wait, and every later call raises.
- A raw kernel, which `launch` runs, faults on a host pointer. A grid of 0 blocks sets an error that the next
  kernel from the same thread reports, once.
- While a `Graph` is captured, waiting for the device raises and ruins the capture.
- It has its own random generator, a current device and a memory limit. Backward runs on another thread.
- With `state.float64 = False` it refuses float64, as MPS does.

Importing this registers the device for the rest of the process, and must come before any backward.
"""

import threading
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


@dataclass
class State:
    to_host: int = 0
    to_device: int = 0
    float64: bool = True
    capacity: int = 1 << 36
    current: int = 0
    # The fault that a kernel has made, and whether the host has waited for that kernel since.
    fault: str | None = None
    noticed: bool = False
    # The threads whose last launch was refused.
    refused: set[int] = field(default_factory=set)
    capturing: "Graph | None" = None


state = State()
_generator = torch.Generator()
_allocated = 0


def reset():
    """What a new process would find. No real device can do this."""
    vars(state).update(vars(State()))


def fault(what="an illegal memory access was encountered"):
    """For a kernel to call, in place of a wild store."""
    state.fault = state.fault or what


def launch(kernel, blocks, *tensors):
    """A raw kernel: it checks nothing, and no mode sees it. `kernel` gets CPU tensors over their memory."""
    for tensor in tensors:
        tensor.data_ptr()

    def run():
        with _disable_current_modes(), torch.no_grad():
            kernel(*map(_host, tensors))

    if not blocks:
        state.refused.add(threading.get_ident())
    elif any(tensor.is_cpu for tensor in tensors):
        fault()
    else:
        _captured(run)
        run()


class Graph:
    """As `torch.cuda.CUDAGraph`, except that the work also runs while it is captured."""

    def capture_begin(self):
        self.work, self.ruined, state.capturing = [], False, self

    def capture_end(self):
        state.capturing = None
        if self.ruined:
            raise RuntimeError("toy error: operation failed due to a previous error during capture")

    def replay(self):
        with _disable_current_modes(), torch.no_grad():
            for work in self.work:
                work()


@contextmanager
def graph(captured):
    synchronize()
    captured.capture_begin()
    try:
        yield
    finally:
        captured.capture_end()


def _captured(work):
    if state.capturing:
        state.capturing.work.append(work)


def synchronize(device=None):
    if state.capturing:
        state.capturing.ruined = True
        raise RuntimeError("toy error: operation not permitted when stream is capturing")
    if state.fault:
        state.noticed = True
        raise RuntimeError(f"toy error: {state.fault}")


class _Module(_DummyBackendModule):
    """`torch.toy`"""

    synchronize = staticmethod(synchronize)
    # Without this, checkpointing would not restore the generator for its second forward.
    _initialized = True

    def __init__(self):
        self.Graph = Graph

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return state.capturing is not None

    def current_device(self):
        return state.current

    @contextmanager
    def device(self, device):
        before, state.current = state.current, torch.device(device).index
        try:
            yield
        finally:
            state.current = before

    def mem_get_info(self, device=None):
        return state.capacity - _allocated, state.capacity

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, new_state, device=None):
        _generator.set_state(new_state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("toy", _Module())
DEVICE = torch.device("toy", 0)
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset

# These only describe memory, so the CPU's kernels serve any device.
_DESCRIBING = "as_strided view _reshape_alias unfold view_as_real view_as_complex set_ is_set_to".split()
_COPYING = ("copy_", "_copy_from")
_NO_LAUNCH = ("empty", "resize", "_local_scalar_dense")
# These take CPU tensors beside the device's.
_MIXING = "index index_put index_put_ _index_put_impl_ _ctc_loss _ctc_loss_backward".split()
# The host needs their values, or the size of their result.
_WAITING = "_local_scalar_dense equal allclose nonzero masked_select _unique2 unique_dim bincount".split()
# On CUDA, these check the values that they are given in the kernel.
_ASSERTING = """index index_put _index_put_impl index_select index_add index_copy index_fill index_reduce
    gather scatter scatter_add scatter_reduce take put embedding _embedding_bag _embedding_bag_forward_only
    nll_loss_forward nll_loss2d_forward binary_cross_entropy multi_margin_loss multilabel_margin_loss_forward
    max_unpool2d max_unpool3d multinomial _assert_async""".split()


def _flagged(tensor, like):
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _host(tensor):
    """A CPU tensor over the very memory of a toy tensor."""
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _flagged(host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride()), tensor)


def _count(size):
    global _allocated
    _allocated += size


def _toy(host, tensor=None):
    """Hand a CPU tensor's memory over to the device, as a new tensor or as `tensor`."""
    if not state.float64 and host.dtype in (torch.float64, torch.complex128):
        raise TypeError("Cannot convert a toy Tensor to float64 dtype as the device doesn't support float64")
    memory = host.untyped_storage()
    if tensor is None:
        tensor = _flagged(torch._C._acc.create_empty_tensor((0,), host.dtype), host)
    storage = tensor.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()) or not memory.nbytes():
        if _allocated + memory.nbytes() > state.capacity:
            raise torch.OutOfMemoryError(f"toy out of memory. Tried to allocate {memory.nbytes()} bytes")
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
        storage.memory = memory
        _count(memory.nbytes())
        weakref.finalize(storage, _count, -memory.nbytes())
    _SET.redispatch(_CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, each) for each in value)
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    return function(value)


def _copy(target, source, non_blocking=False):
    source = torch.as_tensor(source)
    if state.noticed or target.is_cpu:
        synchronize()
    if target.is_cpu:
        state.to_host += target.nbytes
    elif source.is_cpu:
        state.to_device += source.nbytes
    _captured(partial(_copy, target, source))
    (target if target.is_cpu else _host(target)).copy_(source if source.is_cpu else _host(source))
    return target


def _kernel(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if state.noticed or name in _WAITING:
        synchronize()
    if threading.get_ident() in state.refused and not name.startswith(_NO_LAUNCH):
        state.refused.remove(threading.get_ident())
        raise RuntimeError("toy error: invalid configuration argument")
    randomness = _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext()
    if any(_is_number(value, spec) for value, spec in zip(args, op._schema.arguments)):
        op = op.overloadpacket
    originals = {}

    def lowered(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            if value.ndim and name not in _MIXING:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got toy and cpu")
            state.to_device += value.nbytes
            return value
        # A kernel may ask whether its `out` is its input.
        host = next((host for host, each in originals.values() if each is value), None)
        host = _host(value) if host is None else host
        originals[id(host)] = host, value
        return host

    def raised(value):
        if not isinstance(value, torch.Tensor):
            state.to_host += 8 * isinstance(value, int | float | complex)
            return value
        return originals[id(value)][1] if id(value) in originals else _toy(value)

    with randomness:
        result = _asserting(op, name, *_mapped(lowered, (args, kwargs)))
    for host, tensor in originals.values():
        # An `out` argument may have been resized.
        if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
            _toy(host, tensor)
    result = _mapped(raised, result)
    if not name.startswith(_NO_LAUNCH):
        _captured(partial(_again, op, args, kwargs, result))
    return result


def _again(op, args, kwargs, result):
    """A replay writes where the capture's results are."""
    for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
        if torch.is_tensor(old) and old is not new:
            _copy(old, new)


def _is_number(value, argument):
    """Torch hands a wrapped scalar to Python as a number, which only the op's other overloads take."""
    return isinstance(value, int | float | complex) and isinstance(argument.type, torch.TensorType)


@contextmanager
def _own_generator():
    with torch.random.fork_rng(devices=[], device_type="toy"):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _asserting(op, name, args, kwargs):
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if name.removesuffix("_") not in _ASSERTING:
            raise
        # If other values would do, the shapes are right, and only the kernel could have known.
        harmless = partial(torch.full_like, fill_value=name in ("multinomial", "_assert_async"))
        first = args[:1] if name.endswith("_") else ()
        others = _mapped(lambda each: harmless(each) if torch.is_tensor(each) else each, args[len(first) :])
        try:
            garbage = op(*first, *others, **kwargs)
        except (IndexError, RuntimeError):
            raise error from None
        fault("device-side assert triggered")
        return garbage


def _register(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or name in _COPYING or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        # Torch's own convolution and layer norm would take another path on a device that it does not know.
        if has_kernel(qualified, "CPU") or name in ("convolution", "convolution_backward"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernel = partial(op.redispatch, _CPU_KERNEL) if name in _DESCRIBING else partial(_kernel, op)
            library.impl(full_name, kernel, "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, target, non_blocking=False: _copy(target, source), "PrivateUse1"
    )
    for key in ("Conjugate", "Negative"):
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)


_library = torch.library.Library("aten", "IMPL")
_register(_library)
