"""Calls of a sharded function at one world size, joined to the caller's autograd graph."""

import itertools
import weakref
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from harness.ranks.placing import Declaration, Placed, output_placements, place
from harness.ranks.pool import Pool, pool_of
from harness.ranks.shares import Share
from harness.ranks.templates import filled
from harness.ranks.torchrun import Group, current_group
from harness.ranks.worker import Input, Job, Modes, Program, Reply, Value, with_state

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
        self.used: set[Pool | Group] = set()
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
        return next((each for each in self.errors if isinstance(each, RanksStuck)), None)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], module: torch.nn.Module | None) -> Any:
        template, inputs = place(self.declaration, args, kwargs, module)
        for each in inputs:
            shares.require_fit(
                each.name, each.tensor.shape, each.placement, self.size, self.declaration.uneven
            )
            if forward_ad.unpack_dual(each.tensor).tangent is not None:
                raise NotImplementedError("forward mode is not carried across ranks")
        device = next((each.tensor.device for each in inputs if not each.tensor.is_cpu), torch.device("cpu"))
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"ranks run on the CPU or on CUDA, not on {device.type}")
        ranks = current_group() or pool_of(self.size, device.type)
        training = [] if module is None else [each.training for each in module.modules()]
        given = {
            at: _inputs(shares.split(snapshot(each.tensor), each.placement, self.size), each.tensor)
            for at, each in enumerate(inputs)
        }
        jobs = self._jobs(ranks, device.type, given, template=template, training=training)
        replies = self._run(ranks, jobs, "forward")
        self.strays = self.strays or replies[0].strays
        if len(counts := {len(each.values) for each in replies}) > 1:
            raise self._noted(Fault(f"the ranks return different numbers of tensors: {sorted(counts)}"))
        count = counts.pop()
        outputs = {
            at: self._join(output_name(at, count), [each.values[at] for each in replies], placement)
            for at, placement in enumerate(output_placements(self.declaration, count))
        }
        if self.output_lengths is None:
            self.output_lengths = {
                each.whole.shape[each.placement.dim]
                for each in outputs.values()
                if isinstance(each.placement, Shard)
            }
        self._compare_plain_values([each.template for each in replies])
        written = self._written(inputs, given, replies)
        outputs |= {count + at: each for at, each in written.items()}
        # The graph must lead to a tensor as it was before it is overwritten.
        before = [
            replace(each, tensor=each.tensor.clone()) if at in written and not each.tensor.is_leaf else each
            for at, each in enumerate(inputs)
        ]
        tensors = self._attached(_Graph(ranks, str(device), before, outputs, jobs, ranks.generation))
        for at in written:
            target = inputs[at].tensor
            _overwrite(target, tensors[count + at].detach() if target.is_leaf else tensors[count + at])
        return filled(replies[self.replica].template, [tensors[at] for at in range(count)])

    def pull(self, graph: _Graph, cotangents: Mapping[int, torch.Tensor]) -> list[torch.Tensor | None]:
        given = {}
        for at, cotangent in cotangents.items():
            output = graph.outputs[at]
            parts = shares.split_cotangent(
                snapshot(cotangent), output.placement, [p.shape for p in output.parts]
            )
            parts = [np.zeros_like(part) if rank in self.muted else part for rank, part in enumerate(parts)]
            given[at] = _inputs(parts, cotangent)
        ranks, first = graph.ranks, graph.jobs[0]
        if graph.generation != ranks.generation:
            self._run(ranks, graph.jobs, "forward")
            graph.generation = ranks.generation
        jobs = self._jobs(ranks, first.modes.device_type, given, of=first.key)
        replies = self._run(ranks, jobs, "backward")
        self.wrote_cotangent |= any(each.wrote_cotangent for each in replies)
        gradients = {}
        for at, each in enumerate(graph.inputs):
            values = [reply.values[at] for reply in replies]
            if each.tensor.requires_grad and any(values):
                values = self._with_zeros(values, each)
                gradients[at] = self._join(f"the gradient to {each.name}", values, each.gradient)
        if first.of is None:
            originals = {at: [job.inputs[at] for job in graph.jobs] for at in first.inputs}
            for at, joined in self._written(graph.inputs, originals, replies).items():
                _overwrite(graph.inputs[at].tensor, to_tensor(joined.whole))
        # For second derivatives the backward is one more sharded function, of the inputs and the cotangents.
        inputs = graph.inputs + [
            Placed(
                f"the cotangent of {graph.outputs[at].name}", each, Replicate(), graph.outputs[at].placement
            )
            for at, each in cotangents.items()
        ]
        tensors = self._attached(_Graph(ranks, graph.device, inputs, gradients, jobs, ranks.generation))
        return [tensors.get(at) for at in range(len(graph.inputs))]

    def _jobs(
        self, ranks: Pool | Group, device_type: str, given: Mapping[int, list[Input]], **rest: Any
    ) -> list[Job]:
        modes = Modes(
            device_type,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            zlib.crc32(torch.get_rng_state().numpy().tobytes()),
        )
        key, released = next(_keys), [ranks.released.pop() for _ in range(len(ranks.released))]
        return [
            Job(modes, {at: each[rank] for at, each in given.items()}, key, released, **rest)
            for rank in range(self.size)
        ]

    def _run(self, ranks: Pool | Group, jobs: Sequence[Job], stage: str) -> list[Reply]:
        if self.stuck:
            raise self.stuck
        self.used.add(ranks)
        try:
            replies = ranks.run(self.program, jobs, stage, self.declaration.timeout)
        except (RankError, Fault) as error:
            raise self._noted(type(error)(str(error))) from None
        if any(each.drew_random_numbers for each in replies):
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
        return dict(zip(graph.outputs, _OnRanks.apply(self, graph, *(each.tensor for each in graph.inputs))))

    def _written(
        self, inputs: Sequence[Placed], given: Mapping[int, list[Input]], replies: Sequence[Reply]
    ) -> dict[int, Joined]:
        def values(at: int) -> list[Value | None]:
            return [
                reply.written.get(at) or Value(own.share.array(), own.share.on_gpu, False, False)
                for reply, own in zip(replies, given[at])
            ]

        positions = sorted({at for reply in replies for at in reply.written})
        return {at: self._join(inputs[at].name, values(at), inputs[at].placement) for at in positions}

    def _with_zeros(self, gradients: Sequence[Value | None], of: Placed) -> list[Value | None]:
        """A rank that no gradient reached has a zero one."""
        if all(gradients):
            return list(gradients)
        zeros = shares.split(np.zeros_like(snapshot(of.tensor)), of.gradient, self.size)
        return [each or Value(zero, of.tensor.is_cuda, False, False) for each, zero in zip(gradients, zeros)]

    def _join(self, name: str, found: Sequence[Value | None], placement: Placement) -> Joined:
        values = [each for each in found if each is not None]
        placement, parts = Replicate() if values[0].whole else placement, [each.array for each in values]
        whole = shares.join(name, parts, placement, self.replica)
        for rank, part in enumerate(parts) if isinstance(placement, Replicate) else ():
            if not same_bits(part, whole):
                self.dissenters.add(rank)
                if self.compares_replicas and (apart := shares.apart(whole, part)):
                    between = f"differs between ranks {self.replica} and {rank} of {self.size}"
                    raise self._noted(Fault(f"{name} is declared Replicate(), but {between}: {apart}"))
        joined = Joined(name, placement, parts, whole, values[0].on_gpu, any(each.tracked for each in values))
        if self.log is not None:
            self.log.append(joined)
        return joined

    def _compare_plain_values(self, templates: Sequence[Any]) -> None:
        for rank, template in enumerate(templates):
            if repr(template) != repr(templates[self.replica]):
                self.dissenters.add(rank)


class _OnRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, session: Session, graph: _Graph, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.session, ctx.graph = session, graph
        outputs = list(graph.outputs.values())
        tensors = [to_tensor(each.whole.copy(), graph.device if each.on_gpu else "cpu") for each in outputs]
        ctx.mark_non_differentiable(*(tensor for tensor, each in zip(tensors, outputs) if not each.tracked))
        ctx.set_materialize_grads(False)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = {at: each for at, each in zip(ctx.graph.outputs, cotangents) if each is not None}
        return None, None, *ctx.session.pull(ctx.graph, given)


def program_of(declaration: Declaration) -> Program:
    """A module goes without its tensors, which come with each call."""
    fn = declaration.fn
    if isinstance(fn, torch.nn.Module):
        state = (*fn.named_parameters(), *fn.named_buffers())
        fn = with_state(fn, {name: torch.empty(0) for name, _ in state})
    return Program(fn, declaration.prepare)


def _inputs(parts: Sequence[Array], whole: torch.Tensor) -> list[Input]:
    return [Input(Share.of(part, whole.is_cuda), whole.requires_grad, whole.is_leaf) for part in parts]


def _overwrite(target: torch.Tensor, values: torch.Tensor) -> None:
    (target if values.requires_grad else target.detach()).copy_(values)
