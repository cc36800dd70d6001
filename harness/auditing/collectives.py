"""Collectives, judged against what the ranks really put in.

Each rank under audit leaves its inputs in the group's store before it joins the collective. So once that has
ended, the inputs are there, or never will be: no rank waits for another, and no collective is added.
"""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.auditing.call_sites import CallSite
from harness.auditing.reading import Span, address, first_unreadable, memory_of, viewed
from harness.auditing.scheduler import Scheduler
from harness.auditing.schemas import Given, Schema, flat, signature, tensors_in
from harness.auditing.tally import CountedCall
from harness.auditing.verdicts import Verdict, against_formula, not_finite, not_judged, proves_nothing
from harness.model.dtypes import Array, dtype_of
from harness.model.errors import listed, one_line
from harness.model.result import Outcome

_PUT_IN = "what the ranks put in"
# A store refuses values of 8 MB. The second is the most that one rank fetches for one call.
_CHUNK, _MOST_BYTES = 1 << 22, 1 << 30
# For each kind: the c10d ops of that kind.
_KINDS = {
    name: kind
    for kind, names in {
        "reduce": "allreduce allreduce_coalesced reduce",
        "broadcast": "broadcast",
        "gather": "allgather allgather_base allgather_coalesced allgather_into_tensor_coalesced gather",
        "reduce_scatter": "reduce_scatter reduce_scatter_base reduce_scatter_tensor_coalesced",
        "scatter": "scatter",
        "exchange": "alltoall alltoall_base",
        "send": "send",
        "receive": "recv recv_any_source",
    }.items()
    for name in names.split()
}
# NumPy's function for each ReduceOp, by its number. An average is a sum that is then divided.
_REDUCTIONS = "add add multiply minimum maximum bitwise_and bitwise_or bitwise_xor".split()
_AVERAGE = 1
# A rank that is not under audit takes nothing out of the store, so it is sent only the first few inputs.
_PRESENT, _ON_TRUST = "harness.audit/present/{}", 3


class Collective:
    """What a call means, apart from its tensors."""

    def __init__(self, schema: Schema, given: Given) -> None:
        self.group: Any = torch.distributed.ProcessGroup.unbox(given["process_group"])
        self.rank, self.size, self.root = self.group.rank(), self.group.size(), given.get("root_rank")
        self.base, self.kind = schema.base, _KINDS[schema.base]
        self.reduction: int | None = given["reduce_op"].op() if "reduce_op" in given else None
        # For an all-to-all of one tensor: how many rows go to each rank.
        self.splits = given.get("input_split_sizes") or ()
        from_root = self.kind in ("broadcast", "scatter")
        self.senders = [self.root or 0] if from_root else range(self.size)
        self.receivers = range(self.size) if self.root is None or from_root else [self.root]

    def shares(self, inputs: Sequence[Any], rank: int) -> list[Any]:
        """The part of this rank's inputs that goes to `rank`."""
        if self.kind in ("reduce", "broadcast", "gather"):
            return list(inputs)
        if self.base in ("reduce_scatter", "scatter", "alltoall"):
            return list(inputs[rank :: self.size])
        if self.splits:
            return [inputs[0][sum(self.splits[:rank]) : sum(self.splits[: rank + 1])]]
        return [array.reshape(self.size, -1)[rank] for array in inputs]

    def result(self, shares: Sequence[Sequence[Any]]) -> list[Any]:
        """Flat pieces that, end to end, are the outputs end to end. `shares` has a list for each sender."""
        if self.reduction is not None:
            sums = (reduce(getattr(np, _REDUCTIONS[self.reduction]), terms) for terms in zip(*shares))
            return [(y / self.size if self.reduction == _AVERAGE else y).reshape(-1) for y in sums]
        by_tensor = self.base in ("allgather", "allgather_into_tensor_coalesced")
        return [share.reshape(-1) for group in (zip(*shares) if by_tensor else shares) for share in group]


def tensors_of(given: Given, side: str) -> list[torch.Tensor]:
    """`side` is "input" or "output". A collective that works in place has the same tensors for both."""
    return list(tensors_in([value for name, value in given.items() if name.startswith((side, "tensors"))]))


@dataclass(eq=False)
class _Pending:
    counted: CountedCall
    outputs: list[torch.Tensor]
    # From the outputs to the verdict.
    decide: Callable[[list[Array]], Verdict]
    work: Any = None
    # How many more writes to its outputs may be its own. Gloo makes some in `wait`.
    own_writes: int = 0

    @property
    def has_ended(self) -> bool:
        return self.work is None or bool(self.work.is_completed())

    def overlaps(self, value: Any) -> bool:
        pairs = ((x, y) for x in tensors_in(value) for y in self.outputs if address(x) == address(y))
        return any(Span(x).overlaps(Span(y)) for x, y in pairs)


class Collectives:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pending: list[_Pending] = []
        self._counts = Counter[Any]()

    def start(self, schema: Schema, given: Given, site: CallSite) -> Callable[[Any], None] | None:
        """Before the collective runs. If it is to be judged, this gives what to call with its result."""
        scheduler, label = self._scheduler, schema.label
        call = Collective(schema, given) if schema.op.namespace == "c10d" and schema.base in _KINDS else None
        if call is None or (call.reduction or 0) >= len(_REDUCTIONS):
            scheduler.leave_out(label, "it talks to other ranks in a way that is not known", site)
            return None
        if why := first_unreadable(given):
            scheduler.leave_out(label, why, site)
            return None
        try:
            decide = self._post(label, given, call)
        except Exception as error:
            scheduler.leave_out(label, f"the ranks cannot share their inputs: {one_line(error)}", site)
            return None
        if call.kind == "send" or call.rank not in call.receivers:
            return None
        if not (scheduler.is_due(counted := scheduler.count(site, label)) and decide):
            return None
        pending = _Pending(counted, tensors_of(given, "output"), decide)
        return partial(self._started, pending, given.get("async_op") is False)

    def _post(self, label: str, given: Given, call: Collective) -> Callable[[list[Array]], Verdict] | None:
        """Leave this rank's inputs for the others. None for a call that no rank judges."""
        group, store, inputs = call.group, call.group.get_group_store(), tensors_of(given, "input")
        if call.kind == "receive":
            return partial(_of_message, store, call.rank)
        if call.kind == "send":
            store.set(_message_key(given["dst"], list(map(viewed, inputs))), b"")
            return None
        # All ranks must count alike, whatever their modules, their values and their share of the rows.
        key = group.group_name, label, call.root, call.reduction, call.kind == "reduce" and signature(inputs)
        self._counts[key] += 1
        if self._counts[key] > self._scheduler.choices.calls(custom=True):
            return None
        if call.size * sum(tensor.nbytes for tensor in inputs) > _MOST_BYTES:
            return lambda _: not_judged("its inputs are too large to share between the ranks")
        name = f"harness.audit/{torch_private.collectives_so_far(group)}/{label}"
        arrays, own = list(map(viewed, inputs)), []
        for rank in call.receivers if call.rank in call.senders else ():
            shares = [np.array(share) for share in call.shares(arrays, rank)]
            if rank == call.rank:
                own = shares
            elif store.check([_PRESENT.format(rank)]) or self._counts[key] <= _ON_TRUST:
                _put(store, f"{name}/{call.rank}/{rank}", shares)
        store.set(_PRESENT.format(call.rank), b"")
        return partial(_verdict, store, name, call, own)

    def _started(self, pending: _Pending, is_blocking: bool, returned: Any) -> None:
        pending.work = torch.distributed.Work.unbox(flat(returned)[-1])
        if is_blocking:
            # The caller is about to wait for it too. On a GPU it may have ended already, and have no work.
            if pending.work is not None:
                pending.work.wait()
            self._settle(pending)
        else:
            pending.own_writes = len(pending.outputs)
            self._pending.append(pending)

    def touched(self, read: Any, written: Any = ()) -> None:
        """An asynchronous result is read when the step first uses it. To wait sooner could deadlock."""
        for pending in list(self._pending):
            if pending.overlaps(read):
                self._settle(pending)
            elif pending.overlaps(written):
                pending.own_writes -= 1
                if pending.own_writes < 0 or pending.has_ended:
                    self._settle(pending)

    def close(self) -> None:
        for pending in list(self._pending):
            if pending.has_ended or not pending.own_writes:
                self._settle(pending)
            else:
                self._scheduler.record(pending.counted, not_judged("it was still running at the end"))

    def _settle(self, pending: _Pending) -> None:
        if pending in self._pending:
            self._pending.remove(pending)
        if any(tensor.numel() and memory_of(tensor) is None for tensor in pending.outputs):
            verdict = proves_nothing("its result was freed before it was used")
        else:
            verdict = self._scheduler.verdict(pending.decide, list(map(viewed, pending.outputs)))
        self._scheduler.record(pending.counted, verdict)


def _put(store: Any, key: str, arrays: list[Array]) -> None:
    data = pickle.dumps(arrays)
    starts = range(0, len(data), _CHUNK)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", data[start : start + _CHUNK])
    store.set(key, str(len(starts)))


def _take(store: Any, key: str) -> list[Array] | None:
    if not store.check([key]):
        return None
    keys = [f"{key}/{index}" for index in range(int(store.get(key)))]
    data = b"".join(map(store.get, keys))
    for taken in (key, *keys):
        store.delete_key(taken)
    return list(pickle.loads(data))


def _verdict(store: Any, name: str, call: Collective, own: list[Array], outputs: list[Array]) -> Verdict:
    found = {at: own if at == call.rank else _take(store, f"{name}/{at}/{call.rank}") for at in call.senders}
    if absent := [f"rank {at}" for at, share in found.items() if share is None]:
        return not_judged(f"{listed(absent)} did not audit it, so not all inputs are known")
    shares: Any = list(found.values())
    if not any(array.size and array.any() for array in flat([shares, outputs])):
        return proves_nothing("its tensors are empty or zero")
    if call.reduction is not None and not all(np.isfinite(array * 1.0).all() for array in flat(shares)):
        return not_finite()
    ends = np.cumsum([array.size for array in outputs])[:-1]

    def formula(shares: Any) -> tuple[Array, ...]:
        pieces = call.result(shares)
        if [array.size for array in pieces] != [array.size for array in outputs]:
            pieces = np.split(np.concatenate(pieces), ends)
        return tuple(piece.reshape(like.shape) for piece, like in zip(pieces, outputs))

    rounds = call.reduction is not None and dtype_of(outputs[0]).inexact
    return against_formula(_PUT_IN, formula, shares, outputs, exact=not rounds)


def _message_key(receiver: int, arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    return f"harness.audit/message/{receiver}/{digest}"


def _of_message(store: Any, rank: int, outputs: list[Array]) -> Verdict:
    """Messages have no number that both ends know, so one that was not sent may only have gone unaudited."""
    if not store.check([_message_key(rank, outputs)]):
        return not_judged("no rank under audit sent what it received")
    return Verdict(Outcome("passed", margin=0.0, sensitivity=0.0), _PUT_IN)
