"""PyTorch as a backend, on any of its devices through one code path."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from harness import torch_private
from harness.backends.built_in import KNOWN, map_present, present, with_gaps
from harness.backends.device_array import reader_for
from harness.backends.protocol import Arrays, Backend, NoGraph, Run
from harness.backends.torch_arrays import to_array, to_tensor
from harness.backends.torch_asserts import asserts_forestalled
from harness.backends.torch_derivatives import tangents_of
from harness.backends.torch_devices import finish, made_current, seed_generators
from harness.backends.torch_flags import full_precision
from harness.backends.torch_ops import stock_ops
from harness.model.call import Call, Derivative, Rule
from harness.model.dtypes import DTYPES, Array
from harness.model.errors import Fault, one_line
from harness.model.layouts import ALIGNMENT, copy_with_layout

_NOT_IMPLEMENTED = re.compile(
    r"not implemented|not yet implemented|unsupported (d|scalar ?)?type|low precision dtypes not supported"
    r"|(does not|doesn't) (currently )?support "
    r"(complex|half|bfloat16|float64|bool|double backward|automatic diff)"
    r"|once_differentiable|must implement (the )?jvp|does not have support for that dtype",
    re.IGNORECASE,
)
# To a cache that goes by version counters, each stand-in for a parameter must look like an update of it.
_VERSIONS = itertools.count(step=256)


class TorchBackend(Backend):
    """Subclass this and list your kernels: `ops = {"softmax": my_softmax}`."""

    dtypes = tuple(DTYPES)
    devices: Sequence[str] = ("cpu", "cuda")
    strides = True
    # Whether `apply` runs the kernel under torch.compile, as a script of a failure then must.
    compiles = False

    def forward(self, fn: Any, call: Call) -> Run:
        tensors = self.tensors(call)
        outputs = self.apply(fn, call, tensors)
        finish(call.device)
        read = reader_for(call.arrays)
        last_cotangents: list[torch.Tensor | None] = []

        def pullback(cotangents: Arrays) -> Arrays:
            last_cotangents[:] = map(_beside, cotangents, outputs)
            try:
                gradients = differentiate(outputs, [tensors[index] for index in call.wrt], last_cotangents)
            except RuntimeError as error:
                # The backward has not declined this input: it has answered, with a wrong shape.
                if "returned an invalid gradient" in str(error):
                    raise Fault(f"the backward raised {one_line(error)}") from error
                raise
            finish(call.device, backward=True)
            return map_present(read, gradients)

        def read_back() -> tuple[Arrays, Arrays, Arrays]:
            return map_present(read, tensors), map_present(read, outputs), map_present(read, last_cotangents)

        devices = list(map(_device_of, outputs))
        return Run([read(output) for output in outputs], pullback, read_back, devices)

    def tensors(self, call: Call) -> list[torch.Tensor]:
        tensors = [_aligned(array, call.device_of(at)) for at, array in enumerate(call.arrays)]
        for index in call.wrt:
            tensors[index].requires_grad_()
        if call.pinned:
            stand_ins = [tensors[index] for index in call.pinned]
            torch_private.set_version_counters(stand_ins, [2**30 + next(_VERSIONS) % 2**30] * len(stand_ins))
        return tensors

    def apply(self, fn: Any, call: Call, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The flat outputs of `fn` on `tensors`. Every mode of differentiation goes through here."""
        if not call.arrays:
            # No input says where the result belongs.
            with torch.device(call.device):
                return call.apply(fn, tensors)
        if call.mutates:
            # Autograd refuses a write into a leaf.
            tensors = [
                writable_copy(tensor) if at in call.mutates else tensor for at, tensor in enumerate(tensors)
            ]
        return call.apply(fn, tensors)

    def jvp(self, fn: Any, call: Call, tangents: Sequence[Array]) -> Arrays:
        tensors = self.tensors(call.with_arrays([array.copy() for array in call.arrays]))
        with forward_ad.dual_level():
            for index, tangent in zip(call.wrt, tangents):
                tensors[index] = forward_ad.make_dual(tensors[index], _beside(tangent, tensors[index]))
            outputs = self.apply(fn, call, tensors)
            pushed = [
                forward_ad.unpack_dual(output).tangent if torch.is_tensor(output) else None
                for output in outputs
            ]
        finish(call.device)
        if all(tangent is None for tangent in pushed):
            raise NotImplementedError("no output carries a tangent")
        return map_present(to_array, pushed)

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        tensors = self.tensors(call)
        inputs = [tensors[index] for index in call.wrt]
        outputs = self.apply(fn, call, tensors)
        weights = map_present(torch.Tensor.requires_grad_, map(_beside, cotangents, outputs))
        gradients = differentiate(outputs, inputs, weights, create_graph=True)
        finish(call.device, backward=True)
        tracked = [gradient for gradient in present(gradients) if gradient.requires_grad]
        if not tracked:
            raise NoGraph("the gradients are not differentiable: they carry no graph")
        # once_differentiable hangs its error on detached copies, which no gradient to the inputs reaches.
        if _has_error_node(tracked):
            raise NotImplementedError("the backward is marked once_differentiable")
        directions = list(map(_beside, tangents, inputs))
        second = map_present(to_array, differentiate(gradients, inputs + present(weights), directions))
        finish(call.device, backward=True)
        return second[: len(inputs)], with_gaps(second[len(inputs) :], weights)

    def derivative(self, weights: Arrays, forward: bool) -> Rule:
        def rule(fn: Any, call: Call, tensors: Sequence[torch.Tensor]) -> list[Any]:
            def function(varied: Sequence[torch.Tensor]) -> list[Any]:
                given = dict(enumerate(tensors)) | dict(zip(call.wrt, varied))
                return self.apply(fn, call, list(given.values()))

            def like(values: Sequence[Any]) -> list[Any]:
                return [w if w is None else to_tensor(w.copy()).to(y) for w, y in zip(weights, values)]

            inputs = [tensors[index] for index in call.wrt]
            if forward:
                return tangents_of(function, inputs, like(inputs), isinstance(fn, Derivative) and fn.forward)
            outputs = function(inputs)
            cotangents = [g if g is None else g * (2 + y.real.tanh()) for g, y in zip(like(outputs), outputs)]
            gradients = differentiate(outputs, inputs, cotangents, create_graph=True)
            if _has_error_node(present(gradients)):
                raise NotImplementedError("a backward is marked once_differentiable")
            # An empty sum keeps a gradient that is constant in the graph, so that its derivative is zero.
            return [
                (torch.zeros_like(x) if g is None else g) + x.reshape(-1)[:0].sum()
                for g, x in zip(gradients, inputs)
            ]

        return rule

    def is_unsupported(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or bool(_NOT_IMPLEMENTED.search(str(error)))

    def device_problem(self, device: str) -> str | None:
        if device.startswith("cuda") and not torch.cuda.is_available():
            built = torch.backends.cuda.is_built()
            return (
                "torch finds no CUDA device" if built else f"torch {torch.__version__} is built without CUDA"
            )
        # The error of a refused launch is reported once. Only one that comes again has killed the device.
        return _trial_launch(device) and _trial_launch(device)

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        # Leaving inference mode turns the devices' threads on. An audit would then wait for one that waits.
        threaded = torch.autograd.is_multithreading_enabled()
        with (
            made_current(device),
            full_precision(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(threaded),
        ):
            yield

    def refusing_on_the_host(self, device: str) -> AbstractContextManager[Any]:
        # Under a dispatch mode nothing is compiled.
        return nullcontext() if self.compiles else asserts_forestalled(device)

    def seed(self, seed: int, device: str) -> None:
        seed_generators(seed % 2**63, device)

    @contextmanager
    def poisoned_memory(self) -> Iterator[None]:
        # Deterministic mode fills `empty` with NaN.
        enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        options: Any = torch.utils.deterministic
        filled, options.fill_uninitialized_memory = options.fill_uninitialized_memory, True
        torch_private.set_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch_private.set_deterministic_algorithms(enabled, warn_only=warn_only)
            options.fill_uninitialized_memory = filled

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}


class StockTorch(TorchBackend):
    """PyTorch's own kernels: the built-in backend `torch`."""

    name = "torch"
    known_issues = KNOWN / "torch.toml"

    def __init__(self) -> None:
        self.ops = stock_ops()


def _trial_launch(device: str) -> str | None:
    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:
        return one_line(error)
    return None


def differentiate(
    outputs: Sequence[Any],
    inputs: Sequence[torch.Tensor],
    cotangents: Sequence[torch.Tensor | None],
    create_graph: bool = False,
    repeatable: bool = True,
) -> Sequence[torch.Tensor | None]:
    """A VJP over those outputs that have both a graph and a cotangent."""
    pairs = [
        pair
        for pair in zip(outputs, cotangents)
        if pair[1] is not None and getattr(pair[0], "requires_grad", False)
    ]
    if not pairs or not inputs:
        return [None] * len(inputs)
    tracked, weights = zip(*pairs)
    if all(map(_are_alike, tracked, weights)) and not has_torch_function((*tracked, *weights, *inputs)):
        # What `grad` comes to. Its checks take as long as a small backward, and the first imports sympy.
        return torch_private.run_engine(tracked, weights, repeatable, create_graph, tuple(inputs))
    return torch.autograd.grad(tracked, inputs, weights, repeatable, create_graph, allow_unused=True)


def _are_alike(output: torch.Tensor, cotangent: Any) -> bool:
    plain = type(output) is type(cotangent) is torch.Tensor and not (output.is_nested or cotangent.is_nested)
    return plain and output.shape == cotangent.shape and output.dtype is cotangent.dtype


def writable_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is no leaf. `clone` would close its gaps, and the kernel would never see them."""
    overlaps = any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape))
    if torch_private.functorch_is_active() or overlaps or tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor.clone()
    whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    storage = whole.clone().untyped_storage()
    twin = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.copy_(tensor)


def _has_error_node(tensors: Sequence[torch.Tensor]) -> bool:
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name().endswith("::Error"):
                return True
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return False


def _beside(array: Array | None, value: Any) -> Any:
    """`array`, if there is one, as a tensor on the device of `value`."""
    return None if array is None else _aligned(array, _device_of(value) or "cpu")


def _device_of(value: Any) -> str:
    return "" if not isinstance(value, torch.Tensor) else "cpu" if value.is_cpu else str(value.device)


def _aligned(array: Array, device: str) -> torch.Tensor:
    """The array as a tensor whose storage starts where one of torch's own might."""
    tensor = to_tensor(array, device)
    if tensor.is_cpu and (tensor.data_ptr() - tensor.storage_offset() * array.itemsize) % ALIGNMENT:
        return to_tensor(copy_with_layout(array))
    return tensor
