"""Calls of a sharded function at one world size, joined to the caller's autograd graph."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.distributed.tensor import Placement, Replicate, Shard

from harness.backends.torch_arrays import snapshot, to_tensor
from harness.judge.elements import same_bits
from harness.judge.observing import output_name
from harness.model.dtypes import Array
from harness.model.errors import Fault, UsageError
from harness.oracles.draws import is_replaying
from harness.ranks import shares
from harness.ranks.errors import RankError, RanksStuck
from harness.ranks.placing import Declaration, Placed, for_each, place
from harness.ranks.pool import Pool, pool_of
from harness.ranks.shares import Share
from harness.ranks.templates import filled
from harness.ranks.torchrun import Group, current_group
from harness.ranks.worker import Job, Modes, Program, Reply, with_state

_keys = itertools.count()
# How far the caller's generator moves when the ranks draw: no reference should happen to draw as many.
_DRAWN = 997


@dataclass(frozen=True, eq=False)
class Joined:
    """A whole tensor, and what each rank had of it."""

    name: str
    placement: Placement
    parts: list[Array]
    whole: Array
    on_gpu: bool
    tracked: bool


@dataclass(eq=False)
class _Graph:
    """The caller's end of an autograd graph that the ranks keep."""

    ranks: Pool | Group
    device: str
    inputs: list[Placed]
    # By their position on the ranks.
    outputs: dict[int, Joined]
    # To build it again if the ranks were replaced.
    jobs: list[Job]
    generation: int


class Session:
    def __init__(self, declaration: Declaration, size: int) -> None:
        self.declaration, self.size = declaration, size
        self.program = program_of(declaration)
        # The rank whose replicas stand for all, and the others, whose replicas had other bits.
        self.replica = 0
        self.dissenters: set[int] = set()
        # Set if nothing else will judge those.
        self.compares_replicas = True
        self.errors: list[Exception] = []
        self._used: set[Pool | Group] = set()
        self.strays: list[tuple[int, ...]] = []
        self.wrote_cotangent = False
        # Of the axes along which the first call's outputs were sharded.
        self.output_lengths: set[int] | None = None
        # For clues: the tensors that were joined, and the ranks whose cotangents are made zero.
        self.log: list[Joined] | None = None
        self.muted: Sequence[int] = ()

    def __deepcopy__(self, memo: Any) -> "Session":
        return self

    @property
    def stuck(self) -> RanksStuck | None:
        return next((error for error in self.errors if isinstance(error, RanksStuck)), None)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], module: torch.nn.Module | None) -> Any:
        template, inputs = place(self.declaration, args, kwargs, module)
        self.declaration.require_fit(inputs, self.size)
        if any(forward_ad.unpack_dual(arg.tensor).tangent is not None for arg in inputs):
            raise NotImplementedError("forward mode is not carried across ranks")
        device = next((arg.tensor.device for arg in inputs if not arg.tensor.is_cpu), torch.device("cpu"))
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"ranks run on the CPU or on CUDA, not on {device.type}")
        ranks = current_group() or pool_of(self.size, device.type)
        training = [] if module is None else [submodule.training for submodule in module.modules()]
        given = {
            at: _shares(shares.split(snapshot(arg.tensor), arg.placement, self.size), arg.tensor)
            for at, arg in enumerate(inputs)
        }
        jobs = self._jobs(ranks, device.type, given, template=template, training=training)
        replies = self._run(ranks, jobs, "forward")
        self.strays = self.strays or replies[0].strays
        outputs, written = self._outputs(replies), self._written(inputs, jobs, replies)
        count = len(outputs)
        outputs |= {count + at: joined for at, joined in written.items()}
        # The graph must lead to a tensor as it was before it is overwritten.
        before = [
            arg._replace(tensor=arg.tensor.clone()) if at in written and not arg.tensor.is_leaf else arg
            for at, arg in enumerate(inputs)
        ]
        tensors = self._attached(_Graph(ranks, str(device), before, outputs, jobs, ranks.generation))
        for at in written:
            target = inputs[at].tensor
            _overwrite(target, tensors[count + at].detach() if target.is_leaf else tensors[count + at])
        return filled(replies[self.replica].template, [tensors[at] for at in range(count)])

    def _outputs(self, replies: Sequence[Reply]) -> dict[int, Joined]:
        if len(counts := {len(reply.values) for reply in replies}) > 1:
            raise self._noted(Fault(f"the ranks return different numbers of tensors: {sorted(counts)}"))
        count = counts.pop()
        declared = for_each("tensors that the function returns", "outputs", self.declaration.outputs, count)
        outputs = {
            at: self._join(output_name(at, count), [reply.values[at] for reply in replies], placement)
            for at, placement in enumerate(declared)
        }
        if self.output_lengths is None:
            sharded = ((out.whole, out.placement) for out in outputs.values())
            self.output_lengths = {whole.shape[how.dim] for whole, how in sharded if isinstance(how, Shard)}
        # Results that are no tensors must agree too.
        plain = [repr(reply.template) for reply in replies]
        self.dissenters |= {rank for rank, text in enumerate(plain) if text != plain[self.replica]}
        return outputs

    def pull(self, graph: _Graph, cotangents: Mapping[int, torch.Tensor]) -> list[torch.Tensor | None]:
        # For second derivatives the backward is one more sharded function, of the inputs and the cotangents.
        given, inputs = {}, list(graph.inputs)
        for at, cotangent in cotangents.items():
            output = graph.outputs[at]
            shapes = [part.shape for part in output.parts]
            parts = shares.split_cotangent(snapshot(cotangent), output.placement, shapes)
            parts = [np.zeros_like(part) if rank in self.muted else part for rank, part in enumerate(parts)]
            given[at] = _shares(parts, cotangent)
            inputs.append(Placed(f"the cotangent of {output.name}", cotangent, Replicate(), output.placement))
        ranks, first = graph.ranks, graph.jobs[0]
        if graph.generation != ranks.generation:
            self._run(ranks, graph.jobs, "forward")
            graph.generation = ranks.generation
        jobs = self._jobs(ranks, first.modes.device_type, given, of=first.key)
        replies = self._run(ranks, jobs, "backward")
        self.wrote_cotangent |= any(reply.wrote_cotangent for reply in replies)
        gradients = {}
        for at, arg in enumerate(graph.inputs):
            values = [reply.values[at] for reply in replies]
            if arg.tensor.requires_grad and any(values):
                values = self._with_zeros(values, arg)
                gradients[at] = self._join(f"the gradient to {arg.name}", values, arg.gradient)
        if first.of is None:
            for at, joined in self._written(graph.inputs, graph.jobs, replies).items():
                _overwrite(graph.inputs[at].tensor, to_tensor(joined.whole))
        tensors = self._attached(_Graph(ranks, graph.device, inputs, gradients, jobs, ranks.generation))
        return [tensors.get(at) for at in range(len(graph.inputs))]

    def leave_nothing(self, only_if_lost: bool) -> None:
        for ranks in self._used:
            ranks.leave_nothing(only_if_lost)

    def _jobs(
        self, ranks: Pool | Group, device_type: str, given: Mapping[int, list[Share]], **rest: Any
    ) -> list[Job]:
        modes, key = Modes.here(device_type), next(_keys)
        released = [ranks.released.pop() for _ in range(len(ranks.released))]
        return [
            Job(modes, {at: parts[rank] for at, parts in given.items()}, key, released, **rest)
            for rank in range(self.size)
        ]

    def _run(self, ranks: Pool | Group, jobs: Sequence[Job], stage: str) -> list[Reply]:
        if self.stuck:
            raise self.stuck
        self._used.add(ranks)
        try:
            replies = ranks.run(self.program, jobs, stage, self.declaration.timeout)
        except (RankError, Fault) as error:
            raise self._noted(type(error)(str(error))) from None
        if any(reply.drew_random_numbers for reply in replies):
            if is_replaying():
                raise NotImplementedError("random numbers that a rank draws cannot be replayed")
            # That is how `check` sees a random function, and it gives the next call another seed.
            torch.rand(_DRAWN)
        return replies

    def _noted(self, error: Exception) -> Exception:
        self.errors.append(type(error)(str(error)))
        return error

    def _attached(self, graph: _Graph) -> dict[int, torch.Tensor]:
        weakref.finalize(graph, graph.ranks.released.append, graph.jobs[0].key)
        return dict(zip(graph.outputs, _OnRanks.apply(self, graph, *(arg.tensor for arg in graph.inputs))))

    def _written(self, inputs: list[Placed], jobs: list[Job], replies: list[Reply]) -> dict[int, Joined]:
        """The inputs of these forward jobs that any rank overwrote."""
        written = {}
        for at in sorted({at for reply in replies for at in reply.written}):
            values = [reply.written.get(at, job.inputs[at]) for reply, job in zip(replies, jobs)]
            written[at] = self._join(inputs[at].name, values, inputs[at].placement)
        return written

    def _with_zeros(self, gradients: Sequence[Share | None], of: Placed) -> list[Share | None]:
        """A rank that no gradient reached has a zero one."""
        if all(gradients):
            return list(gradients)
        zeros = shares.split(np.zeros_like(snapshot(of.tensor)), of.gradient, self.size)
        return [gradient or Share(zero, of.tensor.is_cuda) for gradient, zero in zip(gradients, zeros)]

    def _join(self, name: str, found: Sequence[Share | None], placement: Placement) -> Joined:
        values = [share for share in found if share is not None]
        placement, parts = Replicate() if values[0].whole else placement, [share.array for share in values]
        whole = shares.join(name, parts, placement, self.replica)
        for rank, part in enumerate(parts) if isinstance(placement, Replicate) else ():
            if not same_bits(part, whole):
                self.dissenters.add(rank)
                if self.compares_replicas and (apart := shares.apart(whole, part)):
                    between = f"differs between ranks {self.replica} and {rank} of {self.size}"
                    raise self._noted(Fault(f"{name} is declared Replicate(), but {between}: {apart}"))
        tracked = any(share.requires_grad for share in values)
        joined = Joined(name, placement, parts, whole, values[0].on_gpu, tracked)
        if self.log is not None:
            self.log.append(joined)
        return joined


class _OnRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, session: Session, graph: _Graph, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.session, ctx.graph = session, graph
        outputs = list(graph.outputs.values())
        tensors = [to_tensor(out.whole.copy(), graph.device if out.on_gpu else "cpu") for out in outputs]
        ctx.mark_non_differentiable(*(tensor for tensor, out in zip(tensors, outputs) if not out.tracked))
        ctx.set_materialize_grads(False)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = {at: tensor for at, tensor in zip(ctx.graph.outputs, cotangents) if tensor is not None}
        return None, None, *ctx.session.pull(ctx.graph, given)


def program_of(declaration: Declaration) -> Program:
    """A module goes without its tensors, which come with each call."""
    fn = declaration.fn
    if isinstance(fn, torch.nn.Module):
        state = (*fn.named_parameters(), *fn.named_buffers())
        fn = with_state(fn, {name: torch.empty(0) for name, _ in state})
    return Program(fn, declaration.prepare)


def _shares(parts: Sequence[Array], of: torch.Tensor) -> list[Share]:
    return [Share(part, of.is_cuda, requires_grad=of.requires_grad, leaf=of.is_leaf) for part in parts]


def _overwrite(target: torch.Tensor, values: torch.Tensor) -> None:
    (target if values.requires_grad else target.detach()).copy_(values)
