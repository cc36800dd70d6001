"""What a rank does: the forward and the backward, on its own shares."""

import copy
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from harness.backends.torch import TorchBackend, full_precision, writable_copy
from harness.backends.torch_arrays import to_array
from harness.judge.elements import same_bits
from harness.model.dtypes import Array
from harness.oracles import autograd_graph
from harness.ranks.shares import Share
from harness.ranks.templates import filled, taken_apart


@dataclass(frozen=True, eq=False)
class Program:
    fn: Any
    prepare: Callable[..., Any] | None


class Modes(NamedTuple):
    """The caller's global settings, which the ranks take on."""

    device_type: str
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    poisoned_memory: bool
    seed: int

    @classmethod
    def here(cls, device_type: str) -> "Modes":
        return cls(
            device_type,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            zlib.crc32(torch.get_rng_state().numpy().data),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            # Under torchrun, autograd's own thread may be the one that waits for this rank.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.autocast:
                stack.enter_context(torch.autocast(self.device_type, self.autocast))
            if self.poisoned_memory:
                stack.enter_context(TorchBackend().poisoned_memory())
            for generator in self.generators():
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(self.seed)
            yield

    def generators(self) -> list[torch.Generator]:
        if self.device_type == "cpu":
            return [torch.default_generator]
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


class Job(NamedTuple):
    modes: Modes
    # By position: the forward's tensors, or the cotangents of those outputs that have one.
    inputs: Mapping[int, Share]
    # The key under which this job's graph is kept, and those of graphs that are no longer needed.
    key: int
    released: Sequence[int]
    # For a forward: the arguments, keywords and module state with Holes, and each submodule's mode.
    template: Any = None
    training: Sequence[bool] = ()
    # For a backward: the key of the graph to differentiate.
    of: int | None = None


@dataclass
class Reply:
    # A forward's outputs, or a backward's gradients.
    values: list[Share | None]
    # The forward's inputs that were overwritten, by position.
    written: dict[int, Share] = field(default_factory=dict)
    template: Any = None
    drew_random_numbers: bool = False
    wrote_cotangent: bool = False
    # The shapes of tensors that take a gradient, and are not among the inputs.
    strays: list[tuple[int, ...]] = field(default_factory=list)


@dataclass
class _Graph:
    leaves: list[torch.Tensor]
    # The outputs, and after them the inputs as the function left them.
    outputs: list[Any]
    # The tensors that the function was given, each with its last known values.
    watched: list[tuple[torch.Tensor, Array]]
    # A data parallel wrapper takes its hooks with it when it is freed.
    owner: Any

    def written(self) -> dict[int, Share]:
        changed = {}
        for at, (tensor, before) in enumerate(self.watched):
            if not same_bits(to_array(tensor), before):
                changed[at] = _share(tensor, whole=False)
                self.watched[at] = tensor, changed[at].array
        return changed


class Worker:
    def __init__(self) -> None:
        self.program = Program(None, None)
        self._graphs: dict[int, _Graph] = {}
        self._settings = ExitStack()

    def take(self, program: Program) -> ExitStack:
        """As in one process, the settings of a check hold for all its calls. Closing the result ends them."""
        self._settings.close()
        self.program = program
        self._settings.enter_context(warnings.catch_warnings(action="ignore"))
        self._settings.enter_context(full_precision())
        return self._settings

    def answer(self, job: Job) -> Reply:
        for key in job.released:
            self._graphs.pop(key, None)
        with job.modes.applied():
            before = [generator.get_state() for generator in job.modes.generators()]
            reply = self._forward(job) if job.of is None else self._backward(job, self._graphs[job.of])
            after = [generator.get_state() for generator in job.modes.generators()]
        reply.drew_random_numbers = not all(map(torch.equal, before, after))
        return reply

    def _forward(self, job: Job) -> Reply:
        inputs = list(job.inputs.values())
        leaves = [share.tensor() for share in inputs]
        given = [leaf if share.leaf else writable_copy(leaf) for leaf, share in zip(leaves, inputs)]
        fn, (args, kwargs, state) = self.program.fn, job.template
        added = []
        if isinstance(fn, torch.nn.Module):
            module = with_state(fn, filled(state, leaves))
            for submodule, training in zip(module.modules(), job.training):
                submodule.training = training
            fn = self._prepared(module, job.modes.device_type)
            for name, parameter in module.named_parameters():
                if name in state:
                    leaves[state[name]] = parameter
                elif parameter.requires_grad and not any(parameter is leaf for leaf in leaves):
                    added.append(parameter)
        template, found = taken_apart(fn(*filled(args, given), **filled(kwargs, given)))
        outputs = [tensor for _, tensor in found]
        watched = [(tensor, share.array) for tensor, share in zip(given, inputs)]
        reply = self._kept(job, _Graph(leaves, outputs, watched, fn))
        reply.template = template
        strays = [leaf for leaf in autograd_graph.leaves(outputs) if not any(leaf is own for own in leaves)]
        # A prepared module may compute with gathered copies of its parameters, which are no strays.
        reply.strays = [tuple(leaf.shape) for leaf in (added if self.program.prepare else strays)]
        return reply

    def _prepared(self, module: torch.nn.Module, device_type: str) -> Any:
        if self.program.prepare is None:
            return module
        # A data parallel wrapper refuses a module with nothing to train, so that is frozen once wrapped.
        frozen = not any(parameter.requires_grad for parameter in module.parameters())
        for parameter in module.parameters() if frozen else ():
            parameter.requires_grad_(parameter.is_floating_point())
        prepared = self.program.prepare(module, init_device_mesh(device_type, (dist.get_world_size(),)))
        if frozen:
            module.requires_grad_(False)
        return module if prepared is None else prepared

    def _backward(self, job: Job, graph: _Graph) -> Reply:
        cotangents = {at: share.tensor() for at, share in job.inputs.items()}
        reached = [at for at in cotangents if getattr(graph.outputs[at], "requires_grad", False)]
        try:
            # Not autograd.grad, which runs none of the hooks in which data parallel code reduces.
            torch.autograd.backward(
                [graph.outputs[at] for at in reached],
                [cotangents[at] for at in reached],
                retain_graph=True,
                create_graph=job.modes.grad,
            )
            gradients = [leaf.grad for leaf in graph.leaves]
        finally:
            for leaf in graph.leaves:
                leaf.grad = None
        leaves = [*graph.leaves, *cotangents.values()]
        reply = self._kept(job, replace(graph, leaves=leaves, outputs=gradients))
        reply.wrote_cotangent = any(
            not same_bits(to_array(cotangents[at]), job.inputs[at].array) for at in reached
        )
        return reply

    def _kept(self, job: Job, graph: _Graph) -> Reply:
        local = [out.full_tensor() if isinstance(out, DTensor) else out for out in graph.outputs]
        if job.modes.grad:
            self._graphs[job.key] = replace(graph, outputs=[*local, *(tensor for tensor, _ in graph.watched)])
        values = [
            None if tensor is None else _share(tensor, isinstance(result, DTensor))
            for tensor, result in zip(local, graph.outputs)
        ]
        return Reply(values, graph.written())


def _share(tensor: torch.Tensor, whole: bool) -> Share:
    plain = tensor
    if type(tensor) is not torch.Tensor:
        # The copy waits for an asynchronous collective.
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach().to_dense())
    return Share(to_array(plain).copy(), tensor.is_cuda, requires_grad=tensor.requires_grad, whole=whole)


def with_state(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> torch.nn.Module:
    """A copy of the module, with these parameters and buffers."""
    memo: dict[int, Any] = {id(buffer): state[name] for name, buffer in module.named_buffers()}
    for name, old in module.named_parameters():
        memo[id(old)] = torch.nn.Parameter(state[name], state[name].requires_grad)
        vars(memo[id(old)]).update(vars(old))
    for submodule in module.modules():
        memo |= {id(held): held for held in vars(submodule).values() if isinstance(held, dist.ProcessGroup)}
    return copy.deepcopy(module, memo)
