"""Which items a run has. Inputs are built here only to see which ATen ops they reach."""

import difflib
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from types import ModuleType

from harness.backends.loading import implementation
from harness.engine.fitting import require_applicable
from harness.model.case import Case, CaseSet, Invalid
from harness.model.errors import UsageError, unknown_name
from harness.model.settings import QUICK_CASES_PER_OP
from harness.reference import catalogue_ops
from harness.suite.entries import Entry
from harness.suite.judging import SelfJudging
from harness.suite.targets import Target, Targets


class Selection:
    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self.options = targets.options
        self._ops_with_cases: set[str] = set()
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
        self._ops_with_cases.add(case_set.op.name)
        if not self.options.op or case_set.op.name in self.options.op:
            yield from self._entries(case_set, module)
        elif self._aten:
            from harness.suite.reaching import reaching

            wanted = {each for overloads in self._aten.values() for each in overloads}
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
                for dtype in self._dtypes(case_set, case, target):
                    yield from (Entry(case_set, case, dtype, target, each, label) for each in target.devices)

    def _dtypes(self, case_set: CaseSet, case: str, target: Target) -> list[str]:
        """One that the backend does not declare has items only if it was asked for by name."""
        dtypes, declared = case_set.dtypes(case), target.backend.dtypes
        if isinstance(case_set.cases[case], Invalid) and not set(dtypes) & set(declared):
            possible = case_set.cases[case].dtypes or case_set.op.dtypes
            dtypes = tuple(each for each in possible if each in declared)[:1] or dtypes
        if self.options.dtype:
            return [each for each in dtypes if each in self.options.dtype]
        self._undeclared[target].update(each for each in dtypes if each not in declared)
        return [each for each in dtypes if each in declared]

    def confirm(self, entries: Sequence[Entry]) -> None:
        """Once all is collected: refuse a request that nothing answers, and note what has no cases."""
        requested = self.targets.requested()
        for name in self.options.op:
            if name in self._aten and name not in self._ops_with_cases:
                self._confirm_reached(name, entries)
                continue
            if name not in self._ops_with_cases:
                if name in catalogue_ops():
                    raise UsageError(f"the files that were given have no cases for op {name!r}")
                raise unknown_name("op", name, self._ops_with_cases)
            if name not in self._ops_implemented:
                raise UsageError(f"op {name!r} is not among the ops of {' or '.join(self.options.backend)}")
        for target, dtypes in self._undeclared.items():
            if dtypes:
                left_out = f"{', '.join(sorted(dtypes))} on {target.backend.name}"
                self.targets.not_run[left_out] = "not among the backend's `dtypes`"
        used = {entry.target for entry in entries}
        for target in requested:
            strangers = self._ops_without_cases(target)
            if not target.backend.ops.keys() & self._ops_with_cases:
                advice = "; ".join(f"{name}: {why}" for name, why in list(strangers.items())[:3])
                raise UsageError(
                    f"backend {target.spec} lists no op that has cases here ({advice or 'see `ops`'})"
                )
            if target not in used:
                self.targets.not_run[target.backend.name] = "the selection has nothing for it"
            elif not self.options.op:
                self.targets.not_run |= {f"op {name}": why for name, why in strangers.items()}
        for target in used:
            if target.backend.overrides_kernels:
                from harness.suite.reaching import require_calls

                own = [entry for entry in entries if entry.target is target]
                self.targets.not_run |= require_calls(target, own, self._is_whole(target))

    def required(self, entries: Sequence[Entry], whole: bool) -> dict[str, list[str]]:
        """By backend, the ops that the user named or wrote. The run cannot pass unless each is compared."""
        if self.options.strict is False:
            return {}
        present: dict[Target, set[str]] = defaultdict(set)
        for entry in entries:
            present[entry.target].add(entry.case_set.op.name)
        required = {}
        for target, ops in present.items():
            wanted = {*target.own_ops, *self.options.op, *(ops - catalogue_ops().keys())}
            # An op that judges itself says for itself what it could not compare.
            names = {op for op in wanted if not isinstance(implementation(target.backend, op), SelfJudging)}
            if names := names if whole else names & ops:
                required[target.backend.name] = sorted(names)
        return required

    def _confirm_reached(self, name: str, entries: Sequence[Entry]) -> None:
        from harness.suite.reaching import reaching

        overloads = set(self._aten[name])
        # The cases of an op that was itself named have not been traced.
        named = (entry for entry in entries if entry.case_set.op.name in self.options.op)
        if not (overloads & self._aten_reached or any(reaching(named, overloads))):
            raise UsageError(f"no selected case reaches the ATen op {name} on a torch backend")

    def _is_whole(self, target: Target) -> bool:
        narrowed = self.options.op or self.options.dtype or self.options.check or target.level == "quick"
        return not narrowed and self._ops_with_cases >= catalogue_ops().keys()

    def _ops_without_cases(self, target: Target) -> dict[str, str]:
        known = {*self._ops_with_cases, *catalogue_ops()}
        reasons = {}
        for name in target.backend.ops:
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1)
                advice = f"did you mean {nearest[0]!r}?" if nearest else "give the file that has them"
                reasons[name] = f"{target.backend.name} lists it, but it has no cases; {advice}"
        return reasons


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
