"""Which items a run has. Inputs are built here only to see which ATen ops they reach."""

import difflib
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import product
from types import ModuleType

from harness.backends.loading import implementation
from harness.engine.fitting import require_applicable
from harness.model.case import Case, CaseSet, Invalid
from harness.model.errors import UsageError, unknown_name
from harness.model.settings import QUICK_CASES_PER_OP
from harness.reference import catalogue_ops
from harness.suite import spelling
from harness.suite.entries import Entry
from harness.suite.judging import SelfJudging
from harness.suite.targets import Target, Targets


class Selection:
    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self.options = targets.options
        # The names of the cases that were collected, by op.
        self._collected: dict[str, set[str]] = {}
        self._ops_implemented: set[str] = set()
        # By op, case name and backend: the cases already taken.
        self._taken: dict[tuple[str, str, Target], list[Case]] = {}
        self._undeclared: dict[Target, set[str]] = defaultdict(set)
        self._aten_reached: set[str] = set()

    @cached_property
    def _aten(self) -> dict[str, list[str]]:
        """The values of `--op` that are ATen's names and not the catalogue's, with their overloads."""
        found = {}
        for name in self.options.op:
            if name not in catalogue_ops():
                from harness.backends.aten_kernels import overloads

                # Without its namespace, it may also be an op of the user's own.
                with nullcontext() if name.startswith(("aten::", "aten.")) else suppress(UsageError):
                    found[name] = overloads(name)
        return found

    def entries(self, case_set: CaseSet, module: ModuleType) -> Iterator[Entry]:
        self._collected.setdefault(case_set.op.name, set()).update(case_set.cases)
        if not self.options.op or case_set.op.name in self.options.op:
            yield from self._entries(case_set, module)
        elif self._aten:
            from harness.suite.reaching import reaching

            wanted = {overload for overloads in self._aten.values() for overload in overloads}
            for entry, reached in reaching(self._entries(case_set, module), wanted):
                self._aten_reached |= reached
                yield entry

    def _entries(self, case_set: CaseSet, module: ModuleType) -> Iterator[Entry]:
        name = case_set.op.name
        for target in self.targets.for_op(name, module):
            self._ops_implemented.add(name)
            if limits := target.backend.limits.get(name):
                require_applicable(case_set.op, limits)
            for case in _cases(case_set, target):
                namesakes = self._taken.setdefault((name, case, target), [])
                # One set of cases may be imported into several files.
                if case_set.cases[case] in namesakes:
                    continue
                namesakes.append(case_set.cases[case])
                label = case if len(namesakes) == 1 else f"{case}~{len(namesakes)}"
                for dtype, device in product(self._dtypes(case_set, case, target), target.devices):
                    yield Entry(case_set, case, dtype, target, device, label)

    def _dtypes(self, case_set: CaseSet, case: str, target: Target) -> list[str]:
        """One that the backend does not declare has items only if it was asked for by name."""
        dtypes, declared = case_set.dtypes(case), target.backend.dtypes
        if isinstance(case_set.cases[case], Invalid) and not set(dtypes) & set(declared):
            possible = case_set.cases[case].dtypes or case_set.op.dtypes
            dtypes = tuple(name for name in possible if name in declared)[:1] or dtypes
        if self.options.dtype:
            return [name for name in dtypes if name in self.options.dtype]
        self._undeclared[target].update(name for name in dtypes if name not in declared)
        return [name for name in dtypes if name in declared]

    def confirm(self, entries: Sequence[Entry], whole: bool) -> None:
        """Once all is collected: refuse a request that nothing answers, and note what will not run.

        `whole` is whether every op of each backend was asked for.
        """
        requested, not_run = self.targets.requested(), self.targets.not_run
        for name in self.options.op:
            self._confirm_op(name, entries)
        for target, dtypes in self._undeclared.items():
            if dtypes:
                left_out = f"{', '.join(sorted(dtypes))} on {target.backend.name}"
                not_run[left_out] = "not among the backend's `dtypes`"
        present = _ops_by_target(entries)
        for target in requested:
            caseless = self._ops_without_cases(target)
            if not target.backend.ops.keys() & self._collected.keys():
                advice = (
                    "; ".join(f"{name}: {why}" for name, why in list(caseless.items())[:3]) or "see `ops`"
                )
                raise UsageError(f"backend {target.spec} lists no op that has cases here ({advice})")
            if target not in present:
                not_run[target.backend.name] = "the selection has nothing for it"
            elif not self.options.op:
                not_run |= {f"op {name}": why for name, why in caseless.items()}
        for target in present:
            if target.backend.overrides_kernels:
                from harness.suite.reaching import require_calls

                own = [entry for entry in entries if entry.target is target]
                not_run |= require_calls(target, own, self._covers_catalogue(target))
        not_run |= spelling.unmatched(list(self.targets.loaded.values()), self._collected)
        for target in requested if whole and not self.options.dtype else ():
            for op in target.backend.ops:
                if op not in present.get(target, ()):
                    not_run.setdefault(f"op {op}", f"{target.backend.name} lists it, but no case is for it")

    def required(self, entries: Sequence[Entry], whole: bool) -> dict[str, list[str]]:
        """By backend, the ops that the user named or wrote. The run cannot pass unless each is compared."""
        if self.options.strict is False:
            return {}
        required = {}
        for target, ops in _ops_by_target(entries).items():
            wanted = {*target.own_ops, *self.options.op, *(ops - catalogue_ops().keys())}
            # An op that judges itself says for itself what it could not compare.
            names = {op for op in wanted if not isinstance(implementation(target.backend, op), SelfJudging)}
            if names := names if whole else names & ops:
                required[target.backend.name] = sorted(names)
        return required

    def _confirm_op(self, name: str, entries: Sequence[Entry]) -> None:
        if name in self._collected:
            if name not in self._ops_implemented:
                raise UsageError(f"op {name!r} is not among the ops of {' or '.join(self.options.backend)}")
        elif name in self._aten:
            from harness.suite.reaching import reaching

            overloads = set(self._aten[name])
            # The cases of an op that was itself named have not been traced.
            named = (entry for entry in entries if entry.op in self.options.op)
            if not (overloads & self._aten_reached or any(reaching(named, overloads))):
                raise UsageError(f"no selected case reaches the ATen op {name} on a torch backend")
        elif name in catalogue_ops():
            raise UsageError(f"the files that were given have no cases for op {name!r}")
        else:
            raise unknown_name("op", name, self._collected)

    def _covers_catalogue(self, target: Target) -> bool:
        narrowed = self.options.op or self.options.dtype or self.options.check or target.level == "quick"
        return not narrowed and self._collected.keys() >= catalogue_ops().keys()

    def _ops_without_cases(self, target: Target) -> dict[str, str]:
        known = {*self._collected, *catalogue_ops()}
        reasons = {}
        for name in target.backend.ops:
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1)
                advice = f"did you mean {nearest[0]!r}?" if nearest else "give the file that has them"
                reasons[name] = f"{target.backend.name} lists it, but it has no cases; {advice}"
        return reasons


def _ops_by_target(entries: Sequence[Entry]) -> dict[Target, set[str]]:
    ops = defaultdict(set)
    for entry in entries:
        ops[entry.target].add(entry.op)
    return dict(ops)


def _cases(case_set: CaseSet, target: Target) -> list[str]:
    checks = target.settings.checks
    invalid = [name for name, case in case_set.cases.items() if isinstance(case, Invalid)]
    valid = [name for name in case_set.cases if name not in invalid]
    limit = QUICK_CASES_PER_OP if target.level == "quick" else None
    return (valid[:limit] if checks != ("errors",) else []) + (invalid[:limit] if "errors" in checks else [])


def shard(entries: Sequence[Entry], index: int, count: int) -> list[bool]:
    """Whether each entry is in the shard.

    Entries are ranked by a hash and cut into equal runs, so that a new case moves only those next to a cut.
    The device is no part of the hash: machines with and without a GPU agree on the split.
    """
    names = (entry._replace(device="").id for entry in entries)
    keys = [hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names]
    ranked = sorted(set(keys))
    mine = set(ranked[(index - 1) * len(ranked) // count : index * len(ranked) // count])
    return [key in mine for key in keys]
