"""Catalogue cases on a backend, in this process."""

import importlib
import pkgutil
from functools import cache

import harness.catalogue

from harness import engine
from harness.backends import known_issues
from harness.model.case import CaseSet
from harness.model.settings import LEVELS, Settings


@cache
def families():
    """Family to op name to cases."""
    names = [each.name for each in pkgutil.iter_modules(harness.catalogue.__path__) if each.name[0] != "_"]
    modules = {name: importlib.import_module(f"harness.catalogue.{name}") for name in names}
    return {
        name: {each.op.name: each for each in vars(module).values() if isinstance(each, CaseSet)}
        for name, module in modules.items()
    }


def case_sets():
    return {name: case_set for family in families().values() for name, case_set in family.items()}


def verdict(backend, op, case=None, dtype="float32", checks=LEVELS["standard"], device="cpu"):
    """The result on one case, the op's first by default, before any known issue is applied."""
    case_set = case_sets()[op]
    case = case or next(iter(case_set.cases))
    return engine.run(engine.case_task(case_set, case, dtype, backend, device, Settings(checks)))


def statuses(result):
    return {name: outcome.status for name, outcome in result.checks.items()}


def is_known(backend, result):
    """Whether the backend's own file explains all of a failure."""
    issues = known_issues.KnownIssues(backend).naming(result.op, result.case, result.dtype, result.device)
    known_issues.apply(issues, result)
    return result.status == "known"


def is_known_to_crash(backend, op, case, dtype):
    return any(issue.crashes for issue in known_issues.KnownIssues(backend).naming(op, case, dtype, "cpu"))
