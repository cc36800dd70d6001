"""Replicas of a parameter must agree when the audit ends. The ranks share sums of theirs through the store.

Ranks hold replicas if a DTensor or DistributedDataParallel says so, or if they all-reduce the gradient. They
also do if they began with one and the same model, and nothing shows that they split it among them.
"""

import pickle
import time
import zlib
from collections import Counter
from collections.abc import Collection, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist

from harness import torch_private
from harness.auditing import collectives
from harness.auditing.call_sites import CallSite
from harness.auditing.parameters import Parameter, Parameters, sample
from harness.auditing.reading import address
from harness.auditing.recomputation import against_sums, sums_of
from harness.auditing.scheduler import Scheduler
from harness.auditing.schemas import Given, Schema
from harness.auditing.verdicts import Verdict, not_judged, proves_nothing
from harness.model.dtypes import Array
from harness.model.errors import one_line
from harness.model.failure import Failure
from harness.model.result import Outcome

_LABEL, _OTHERS = "replicas", "the other ranks"
_SUMS = 251
# How long a rank waits for the others to end their audits.
_SECONDS = 30.0
# By the number of collectives before them: how many audits have begun. All ranks count alike.
_audits = Counter[int]()


class _Summary(NamedTuple):
    """What a rank tells the others."""

    # A checksum of the model that it began with. None if that may be a part of a larger one.
    origin: int | None
    backwards: int
    # For each parameter: its sums, and whether an optimizer of this rank updates it.
    parameters: dict[Hashable, tuple[Array, bool]]


class Replicas:
    def __init__(self, scheduler: Scheduler, parameters: Parameters) -> None:
        self._scheduler, self._parameters = scheduler, parameters
        self._store: Any = None
        self._rank, self._size = 0, 0
        # The ranks that are known to hold each parameter, and those that each buffer was reduced over.
        self._holders: dict[Hashable, Collection[int]] = {}
        self._reduced: WeakKeyDictionary[Any, Collection[int]] = WeakKeyDictionary()
        # Whether ranks exchange activations, and whether all have met in a collective.
        self._is_split = self._all_met = False
        self.backwards = 0

    def saw(self, schema: Schema, given: Given, site: CallSite | None, in_custom_code: bool) -> None:
        """Before each op."""
        if not self._size and dist.is_available() and dist.is_initialized():
            self._join()
        if self._store is None or schema.op.namespace != "c10d" or "process_group" not in given:
            return
        ranks = _ranks_of(dist.ProcessGroup.unbox(given["process_group"]))
        is_message = schema.base.startswith(("send", "recv"))
        self._all_met |= len(ranks) == self._size and not is_message
        for tensor in collectives.tensors_of(given, "input") if schema.base.startswith("allreduce") else ():
            if address(tensor):
                self._reduced[tensor.untyped_storage()] = ranks
        # Data parallel code talks from its wrapper, from a parameter's hook, or outside the model.
        node = torch_private.current_autograd_node()
        if node is not None:
            self._is_split |= not hasattr(node, "variable")
        elif site and site.phase == "forward":
            self._is_split |= in_custom_code or site.owner.kind not in ("", "DistributedDataParallel")
        self._is_split |= is_message

    def _join(self) -> None:
        self._rank, self._size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        # A backend with no store has left its collectives unproved.
        with suppress(RuntimeError):
            if world and self._size > 1:
                _audits[number := torch_private.collectives_so_far(world)] += 1
                store = dist.PrefixStore(f"harness.audit/{number}/{_audits[number]}", world.get_group_store())
                store.set(f"began/{self._rank}", "")
                self._store = store

    def look(self) -> None:
        """Learn who holds each parameter, while its gradient and its wrapper are there."""
        if self._store is None:
            return
        wrapped: dict[int, Collection[int]] = {}
        for wrapper in self._scheduler.sites.data_parallel:
            ranks, private = _ranks_of(wrapper.process_group), wrapper.parameters_to_ignore
            for name, tensor in wrapper.module.named_parameters():
                wrapped[id(tensor)] = () if name in private else ranks
        for key, parameter in self._parameters.known.items():
            tensor, gradient = cast(Any, parameter.tensor), parameter.tensor.grad
            if hasattr(tensor, "device_mesh"):
                here = zip(tensor.placements, tensor.device_mesh.get_coordinate() or ())
                line = tuple(slice(None) if placement.is_replicate() else at for placement, at in here)
                self._holders[key] = tensor.device_mesh.mesh[line].flatten().tolist() if line else ()
            elif gradient is not None and address(gradient) and gradient.untyped_storage() in self._reduced:
                self._holders[key] = self._reduced[gradient.untyped_storage()]
            elif id(tensor) in wrapped:
                self._holders.setdefault(key, wrapped[id(tensor)])

    def close(self, finished: bool) -> None:
        """A rank whose step raised leaves nothing to compare, and waits for nobody."""
        if self._store is None:
            return
        known = self._parameters.known if finished else {}
        origin = zlib.crc32(b"".join(parameter.initial.tobytes() for parameter in known.values()))
        readable = {key: parameter for key, parameter in known.items() if sample(parameter.tensor).size}
        sums = {key: (sums_of(p.tensor, _SUMS), p.has_optimizer) for key, p in readable.items()}
        own = _Summary(None if self._is_split else origin, self.backwards, sums)
        trains = any(parameter.has_gradient or parameter.has_optimizer for parameter in known.values())
        due = [key for key in sums if trains and (key in self._holders or known[key].has_moved)]
        try:
            self._store.set(f"ended/{self._rank}", pickle.dumps(own))
            others = self._others() if due and not self._scheduler.choices.waives(_LABEL) else {}
        except RuntimeError as error:
            why = f"the ranks cannot share their parameters' sums: {one_line(error)}"
            self._scheduler.leave_out(_LABEL, why, CallSite(phase="optimizer"))
            return
        finally:
            self._store = None
        for key in due if others else ():
            self._compare(key, known[key], own, others)

    def _others(self) -> dict[int, _Summary | None]:
        found, deadline = {}, time.monotonic() + _SECONDS
        for rank in set(range(self._size)) - {self._rank}:
            # One that joined a collective and has begun no audit is not worth waiting for.
            is_audited = not self._all_met or self._store.check([f"began/{rank}"])
            while not (has_ended := self._store.check([key := f"ended/{rank}"])):
                if not is_audited or time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            found[rank] = pickle.loads(self._store.get(key)) if has_ended else None
        return found

    def _compare(self, key: Hashable, parameter: Parameter, own: _Summary, others: dict[int, Any]) -> None:
        # A rank that told nothing may have begun with the same model too.
        alike = (at for at, other in others.items() if other is None or other.origin == own.origin)
        ranks = [at for at in self._holders.get(key, () if self._is_split else alike) if at != self._rank]
        scheduler, site = self._scheduler, CallSite(parameter.owner, "optimizer")
        if not (ranks and scheduler.is_due(counted := scheduler.count(site, _LABEL))):
            return
        verdicts = [
            scheduler.verdict(self._verdict, key, parameter.name, own, at, others[at]) for at in ranks
        ]
        verdict = min(verdicts, key=lambda verdict: (not verdict.failed, verdict.passed))
        if verdict.passed or verdict.failed or (verdict.final and key in self._holders):
            scheduler.record(counted, verdict)
        else:
            # Nothing says that it should agree, so this is a note and not an obligation.
            counted.entry.add(verdict)

    def _verdict(self, key: Hashable, name: str, own: _Summary, rank: int, other: _Summary | None) -> Verdict:
        if other is None or key not in other.parameters:
            return not_judged(f"rank {rank} did not end an audit of the same parameters")
        (ours, updates), (theirs, also_updates) = own.parameters[key], other.parameters[key]
        if (verdict := against_sums(_OTHERS, ours, theirs, "float32")).passed:
            return verdict
        if own.backwards != other.backwards:
            return not_judged(f"rank {rank} ran another number of backwards in its audit")
        if updates != also_updates:
            return proves_nothing("one rank updates it for the others, and may be yet to send it")
        headline = f"{name} differs between ranks {min(rank, self._rank)} and {max(rank, self._rank)}"
        causes = "is its gradient not reduced, or does a rank start from other values or take another step?"
        waiver = f"if the ranks are meant to differ, {self._scheduler.choices.waiver(_LABEL)}"
        failure = Outcome.failed(Failure(headline, [causes]), verdict.outcome.finding)
        return Verdict(failure, _OTHERS, remarks=[waiver])


def _ranks_of(group: Any) -> Collection[int]:
    """There are none for a group that was made behind the back of torch.distributed."""
    try:
        return dist.get_process_group_ranks(group)
    except KeyError:
        return ()
