"""`check` and `replay` of a sharded function: those of a torch function, for each world size and replica."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import Shard

from harness import engine
from harness.adapters.request import Request
from harness.adapters.torch import torch_check
from harness.adapters.torch.flat_function import name_of
from harness.failures import store
from harness.helpers.saving import PathLike
from harness.model.errors import Fault, UsageError, one_line
from harness.model.failure import Failure
from harness.model.result import Outcome, Result
from harness.model.settings import Settings
from harness.ranks import shares
from harness.ranks.clues import rank_clues
from harness.ranks.placing import Declaration, Placed, place
from harness.ranks.session import Session, program_of
from harness.ranks.torchrun import current_group

_DEFAULT_WORLD_SIZE = 2
# Variants that act on the caller's side alone. They would pass without having tested the ranks.
_OUT_OF_REACH = frozenset(
    """updated opcheck vmap optimizer-step earlier-calls inference-first
    used-twice loaded""".split()
)


class _Misuse(BaseException):
    """Carries a UsageError past the engine, which would take it for the function's own exception."""


class _CheckedSession(Session):
    """Until a call has worked it is given the example, and what does not fit is the caller's mistake."""

    worked = False

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], module: torch.nn.Module | None) -> Any:
        try:
            outputs = super().call(args, kwargs, module)
        except UsageError as error:
            if not (self.worked or self.errors):
                raise _Misuse(error) from None
            if isinstance(error, shares.SharesDiffer):
                raise self._noted(Fault(str(error))) from None
            raise
        self.worked = True
        return outputs


def world_sizes(declaration: Declaration) -> Sequence[int]:
    group = current_group()
    return [group.size] if group else declaration.world_sizes or [_DEFAULT_WORLD_SIZE]


def check(request: Request) -> Result:
    return _led_by_rank_0(request.fn, partial(_check, request))


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    return _led_by_rank_0(fn, partial(_replay, path, fn, reference))


def _check(request: Request) -> Result:
    whole: Any = request.fn
    declaration, sizes = whole.declaration, world_sizes(whole.declaration)
    module = whole if isinstance(whole, torch.nn.Module) else None
    example = place(declaration, request.inputs, request.kwargs, module)[1]
    for size in sizes:
        declaration.require_fit(example, size)
    # The ranks are other processes already.
    settings = replace(request.settings, isolate=False, skip=request.settings.skip | _OUT_OF_REACH)

    def judge(session: Session, fn: Any, reference: Any) -> Result:
        questions = itertools.count()

        def assume(*args: Any, **kwargs: Any) -> Any:
            # The first is about the example, on which a probe may have hung already.
            too_late = next(questions) and session.stuck
            if too_late or not _is_even(session, example, place(declaration, args, kwargs, module)[1]):
                return False
            return request.assume is None or request.assume(*args, **kwargs)

        result = torch_check.check(
            replace(request, fn=fn, reference=reference, assume=assume, settings=settings)
        )
        _account_for_the_ranks(result, session, settings)
        # A suggested waiver repeats what is skipped already, and these are not the caller's.
        if result.failure:
            added = _OUT_OF_REACH - request.settings.skip
            result.amend(waiver=[name for name in result.failure.waiver if name not in added])
            result.amend(
                gradient_waiver=[name for name in result.failure.gradient_waiver if name not in added]
            )
        return result

    results = {}
    for size in sizes:
        results[size] = _on_each_replica(whole, request.reference, size, judge)
        if results[size].status == "failed":
            return results[size]
    result = _merged(name_of(whole), results)
    if left_out := [str(size) for size in declaration.world_sizes if size not in sizes]:
        result.warnings.append(
            f"not compared: world size {', '.join(left_out)}, as this group has {sizes[0]} ranks; "
            "leave out world_size, or run it without torchrun"
        )
    return result


def _replay(path: PathLike, whole: Any, reference: Any) -> Result:
    # A saved failure has no field for the world size, but the function's name ends with it.
    saved = re.search(r"-(\d+)-ranks$", store.load(path).call.op)
    size = int(saved[1]) if saved else world_sizes(whole.declaration)[0]
    if (group := current_group()) and group.size != size:
        raise UsageError(f"it failed on {size} ranks, and this group has {group.size}")
    return _on_each_replica(whole, reference, size, lambda _, *sides: torch_check.replay(path, *sides))


def _is_even(session: Session, example: Sequence[Placed], variant: Sequence[Placed]) -> bool:
    """Any axis that the ranks divide in the example may be split, in an output or inside the function."""
    shapes = {arg.name: arg.tensor.shape for arg in example}
    size, outputs = session.size, session.output_lengths or ()
    for arg in variant:
        shape, before = arg.tensor.shape, shapes.get(arg.name, arg.tensor.shape)
        if len(shape) != len(before):
            return False
        steps = [1 if length % size else size for length in before]
        if isinstance(arg.placement, Shard):
            length = before[arg.placement.dim]
            # As in a reduce-scatter, a whole output may be as long as one shard, and be split again.
            again = length % size**2 == 0 and length // size in outputs and length not in outputs
            steps[arg.placement.dim] = size**2 if again else size
        if not session.declaration.uneven and any(length % step for length, step in zip(shape, steps)):
            return False
    return True


def _on_each_replica(whole: Any, reference: Any, size: int, judge: Callable[..., Result]) -> Result:
    """Replicas may differ by rounding. A rank whose bits were not rank 0's is judged as rank 0 was."""
    session = _CheckedSession(whole.declaration, size)
    session.compares_replicas = reference is None or reference is whole
    fn, results = whole.bound_to(session), []
    for rank in range(size):
        if rank == 0 or rank in session.dissenters:
            session.replica = rank
            try:
                results.append(judge(session, fn, fn if reference is whole else reference))
            except _Misuse as misuse:
                session.leave_nothing(only_if_lost=True)
                raise misuse.args[0] from None
            _account_for_errors(results[-1], session)
            if results[-1].status == "failed":
                break
    result = next((found for found in reversed(results) if found.status != "passed"), results[0])
    if result.status == "failed" and result.finding and (clues := rank_clues(session, fn, result.finding)):
        result.amend(place=[*clues, *(result.failure.place if result.failure else ())])
        result.hint = "; ".join(filter(None, [*clues[1:], result.hint])) or None
    if result.status != "passed" and session.errors:
        session.leave_nothing(only_if_lost=False)
    return replace(result, warnings=_distinct(found.warnings for found in results))


def _account_for_the_ranks(result: Result, session: Session, settings: Settings) -> None:
    """What only the ranks can see, as each has copies of its own."""
    watches_writes = "state" in settings.checks and "mutation" not in settings.skip
    if session.wrote_cotangent and watches_writes and result.status != "failed":
        headline = "the backward overwrote the cotangent, which autograd may share with another node"
        advice = 'reduce a clone; if no other node ever gets it, waive that with skip=["mutation"]'
        result.checks["state"] = Outcome.failed(Failure(headline, [advice]))
        engine.concluded(result)
    if session.strays and "gradient" in settings.checks:
        result.warnings.append(
            f"not compared: the gradients to tensors of shapes {session.strays[:4]}, as the function "
            "holds them and is not given them; pass them as inputs, give the module itself, or freeze them"
        )


def _account_for_errors(result: Result, session: Session) -> None:
    """Add the ranks' stacks to a failure. A fault fails even in a run that was only a probe."""
    if result.status != "failed":
        if fault := next((error for error in session.errors if isinstance(error, Fault)), None):
            headline, *stacks = str(fault).splitlines()
            result.checks["ranks"] = Outcome.failed(Failure(headline, stacks))
            result.fail(Failure(headline, stacks, result.id))
        return
    raised = result.finding and result.finding.raised
    if error := next((error for error in session.errors if one_line(error) == raised), None):
        result.amend(place=str(error).splitlines()[1:])


def _merged(name: str, results: Mapping[int, Result]) -> Result:
    """The least proven of results of which none failed, with what the others left out."""
    worst = min(results.values(), key=lambda result: (result.status == "passed", -(result.margin or 0.0)))
    if len(results) == 1:
        return worst
    checks = {key: replace(own, refused={}, not_checked={}, excused={}) for key, own in worst.checks.items()}
    for size, result in results.items():
        for check, outcome in result.checks.items():
            total = checks.setdefault(check, Outcome(outcome.status, outcome.message))
            total.include(outcome, f", on {size} ranks")
    op = f"{name}-{','.join(map(str, results))}-ranks"
    notes = _distinct(result.notes for result in results.values())
    warnings = _distinct(result.warnings for result in results.values())
    title = f"{op}-{worst.dtype}-{worst.device}"
    return replace(worst, id=title, op=op, checks=checks, notes=notes, warnings=warnings)


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(lists)))


def _led_by_rank_0(whole: Any, judge: Callable[[], Result]) -> Result:
    """Under torchrun one rank judges, so that all run the same variants and get the same verdict."""
    group = current_group()
    if group is None:
        return judge()
    if group.rank:
        verdict = group.follow(program_of(whole.declaration), whole.declaration.timeout)
        if isinstance(verdict, Exception):
            raise verdict
        return Result.from_json(verdict)
    try:
        result = judge()
    except Exception as error:
        usage = isinstance(error, UsageError)
        group.dismiss(UsageError(str(error)) if usage else RuntimeError(f"rank 0 raised {one_line(error)}"))
        raise
    group.dismiss(result.to_json())
    return result
