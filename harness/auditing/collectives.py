"""Collectives, judged against what the ranks really put in.

Each rank under audit leaves its inputs in the group's store before it joins the collective. So once that has
ended, the inputs are there, or never will be: no rank waits for another, and no collective is added.
"""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from harness import torch_private
from harness.auditing.judge import Judge
from harness.auditing.places import Place
from harness.auditing.reading import address, first_unreadable, memory_of, viewed
from harness.auditing.schemas import Given, Schema, flat, signature, tensors_in
from harness.auditing.tally import Entry
from harness.auditing.verdicts import Verdict, against_formula, not_finite, not_judged, proves_nothing
from harness.model.dtypes import DTYPES, Array, dtype_of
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
# By the number of a ReduceOp. An average is a sum that is then divided.
_AVERAGE = 1
_REDUCTIONS = [
    np.add,
    np.add,
    np.multiply,
    np.minimum,
    np.maximum,
    np.bitwise_and,
    np.bitwise_or,
    np.bitwise_xor,
]


@dataclass(frozen=True)
class Collective:
    """What a call means, apart from its tensors."""

    base: str
    rank: int
    size: int
    root: int | None
    reduction: int | None
    # For an all-to-all of one tensor: how many rows go to each rank.
    splits: Sequence[int]

    @classmethod
    def of(cls, schema: Schema, given: Given) -> "Collective":
        group, how = group_of(given), given.get("reduce_op")
        splits = given.get("input_split_sizes") or ()
        reduction = None if how is None else how.op()
        return cls(schema.base, group.rank(), group.size(), given.get("root_rank"), reduction, splits)

    @property
    def kind(self) -> str:
        return _KINDS[self.base]

    @property
    def is_known(self) -> bool:
        return self.base in _KINDS and (self.reduction or 0) < len(_REDUCTIONS)

    @property
    def senders(self) -> Sequence[int]:
        return [self.root or 0] if self.kind in ("broadcast", "scatter") else range(self.size)

    @property
    def receivers(self) -> Sequence[int]:
        return range(self.size) if self.root is None or self.kind in ("broadcast", "scatter") else [self.root]

    def shares(self, inputs: Sequence[Any], rank: int) -> list[Any]:
        """The part of this rank's inputs that goes to `rank`."""
        if self.kind in ("reduce", "broadcast", "gather"):
            return list(inputs)
        if self.base in ("reduce_scatter", "scatter", "alltoall"):
            return list(inputs[rank :: self.size])
        if self.splits:
            return [inputs[0][sum(self.splits[:rank]) : sum(self.splits[: rank + 1])]]
        return [each.reshape(self.size, -1)[rank] for each in inputs]

    def result(self, shares: Sequence[Sequence[Any]]) -> list[Any]:
        """Flat pieces that, end to end, are the outputs end to end. `shares` has a list for each sender."""
        if self.reduction is not None:
            sums = (reduce(_REDUCTIONS[self.reduction], terms) for terms in zip(*shares))
            return [(each / self.size if self.reduction == _AVERAGE else each).reshape(-1) for each in sums]
        by_tensor = self.base in ("allgather", "allgather_into_tensor_coalesced")
        return [each.reshape(-1) for group in (zip(*shares) if by_tensor else shares) for each in group]


def group_of(given: Given) -> Any:
    return torch.distributed.ProcessGroup.unbox(given["process_group"])


def inputs_of(given: Given) -> list[torch.Tensor]:
    return list(tensors_in([each for name, each in given.items() if name.startswith(("input", "tensors"))]))


def outputs_of(given: Given) -> list[torch.Tensor]:
    return list(tensors_in([each for name, each in given.items() if name.startswith(("output", "tensors"))]))


@dataclass(eq=False)
class _Pending:
    entry: Entry
    place: Place
    outputs: list[torch.Tensor]
    # From the outputs to the verdict.
    decide: Callable[[list[Array]], Verdict]
    work: Any = None
    # How many more writes to its outputs may be its own. Gloo makes some in `wait`.
    own_writes: int = 0


class Collectives:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._pending: list[_Pending] = []
        self._counts: dict[Any, int] = {}

    def before(self, schema: Schema, given: Given, place: Place) -> _Pending | None:
        judge, kind = self._judge, _KINDS.get(schema.base)
        if schema.op.namespace != "c10d" or not kind or not (call := Collective.of(schema, given)).is_known:
            judge.leave_out(
                place, schema.label, not_judged("it talks to other ranks in a way that is not known")
            )
            return None
        if why := first_unreadable(given):
            judge.leave_out(place, schema.label, not_judged(why))
            return None
        try:
            decide = self._post(schema, given, call)
        except Exception as error:
            why = f"the ranks cannot share their inputs: {one_line(error)}"
            judge.leave_out(place, schema.label, not_judged(why))
            return None
        if kind == "send" or call.rank not in call.receivers:
            return None
        entry = judge.tally.count(place, schema.label)
        due = judge.is_due(entry, None) and decide
        return _Pending(entry, place, outputs_of(given), decide) if due and decide else None

    def _post(
        self, schema: Schema, given: Given, call: Collective
    ) -> Callable[[list[Array]], Verdict] | None:
        """Leave this rank's inputs for the others. None for a call that no rank judges."""
        group, inputs = group_of(given), inputs_of(given)
        store, label = group.get_group_store(), schema.label
        if call.kind == "receive":
            return partial(_of_message, store, label, call.rank)
        if call.kind == "send":
            arrays = list(map(viewed, inputs))
            store.set(_message_key(given["dst"], arrays), b"")
            return None
        # All ranks must count alike, whatever their modules, their values and their share of the rows.
        key = group.group_name, label, call.root, call.reduction, call.kind == "reduce" and signature(inputs)
        self._counts[key] = self._counts.get(key, 0) + 1
        if self._counts[key] > self._judge.choices.calls(custom=True):
            return None
        if call.size * sum(each.nbytes for each in inputs) > _MOST_BYTES:
            return lambda _: not_judged("its inputs are too large to share between the ranks")
        name = f"harness.audit/{torch_private.collectives_so_far(group)}/{label}"
        arrays, own = list(map(viewed, inputs)), []
        for rank in call.receivers if call.rank in call.senders else ():
            shares = [np.array(each) for each in call.shares(arrays, rank)]
            if rank == call.rank:
                own = shares
            elif store.check([_PRESENT.format(rank)]) or self._counts[key] <= _ON_TRUST:
                _put(store, f"{name}/{call.rank}/{rank}", shares)
        store.set(_PRESENT.format(call.rank), b"")
        return partial(_verdict, store, name, label, call, own)

    def after(self, pending: _Pending, given: Given, returned: Any) -> None:
        pending.work = torch.distributed.Work.unbox(flat(returned)[-1])
        if given.get("async_op") is False:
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
            if _overlap(pending.outputs, read):
                self._settle(pending)
            elif _overlap(pending.outputs, written):
                pending.own_writes -= 1
                if pending.own_writes < 0 or _has_ended(pending):
                    self._settle(pending)

    def close(self) -> None:
        for pending in list(self._pending):
            if _has_ended(pending) or not pending.own_writes:
                self._settle(pending)
            else:
                self._judge.record(
                    pending.entry, pending.place, not_judged("it was still running at the end")
                )

    def _settle(self, pending: _Pending) -> None:
        if pending in self._pending:
            self._pending.remove(pending)
        if any(each.numel() and memory_of(each) is None for each in pending.outputs):
            verdict = proves_nothing("its result was freed before it was used")
        else:
            verdict = self._judge.verdict(partial(pending.decide, list(map(viewed, pending.outputs))))
        self._judge.record(pending.entry, pending.place, verdict)


# A rank that is not under audit takes nothing out of the store, so it is sent only the first few inputs.
_PRESENT, _ON_TRUST = "harness.audit/present/{}", 3


def _has_ended(pending: _Pending) -> bool:
    return pending.work is None or bool(pending.work.is_completed())


def _overlap(outputs: Sequence[torch.Tensor], value: Any) -> bool:
    def extent(tensor: torch.Tensor) -> range:
        memory = memory_of(tensor)
        return (
            range(0)
            if memory is None
            else range(memory.storage_offset(), memory.storage_offset() + len(memory))
        )

    pairs = ((extent(a), extent(b)) for b in tensors_in(value) for a in outputs if address(a) == address(b))
    return any(a.start < b.stop and b.start < a.stop for a, b in pairs)


def _put(store: Any, key: str, arrays: list[Array]) -> None:
    data = pickle.dumps([(each.dtype.name, each.shape, each.tobytes()) for each in arrays])
    starts = range(0, len(data), _CHUNK)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", data[start : start + _CHUNK])
    store.set(key, str(len(starts)))


def _take(store: Any, key: str) -> list[Array] | None:
    if not store.check([key]):
        return None
    keys = [f"{key}/{index}" for index in range(int(store.get(key)))]
    data = b"".join(map(store.get, keys))
    for each in (key, *keys):
        store.delete_key(each)
    return [np.frombuffer(raw, DTYPES[name].numpy).reshape(shape) for name, shape, raw in pickle.loads(data)]


def _verdict(
    store: Any, name: str, label: str, call: Collective, own: list[Array], outputs: list[Array]
) -> Verdict:
    found = {at: own if at == call.rank else _take(store, f"{name}/{at}/{call.rank}") for at in call.senders}
    if absent := [f"rank {at}" for at, each in found.items() if each is None]:
        return not_judged(f"{listed(absent)} did not audit it, so not all inputs are known")
    shares: Any = list(found.values())
    if not any(each.size and each.any() for each in flat([shares, outputs])):
        return proves_nothing("its tensors are empty or zero")
    if call.reduction is not None and not all(np.isfinite(each * 1.0).all() for each in flat(shares)):
        return not_finite()
    ends = np.cumsum([each.size for each in outputs])[:-1]

    def formula(shares: Any) -> tuple[Array, ...]:
        pieces = call.result(shares)
        if [each.size for each in pieces] != [each.size for each in outputs]:
            pieces = np.split(np.concatenate(pieces), ends)
        return tuple(piece.reshape(like.shape) for piece, like in zip(pieces, outputs))

    rounds = call.reduction is not None and dtype_of(outputs[0]).inexact
    return against_formula(label, formula, shares, outputs, _PUT_IN, exact=not rounds)


def _message_key(receiver: int, arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()
    return f"harness.audit/message/{receiver}/{digest}"


def _of_message(store: Any, label: str, rank: int, outputs: list[Array]) -> Verdict:
    """Messages have no number that both ends know, so one that was not sent may only have gone unaudited."""
    if not store.check([_message_key(rank, outputs)]):
        return not_judged("no rank under audit sent what it received")
    return Verdict(Outcome("passed", margin=0.0, sensitivity=0.0), _PUT_IN)
