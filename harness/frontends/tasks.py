"""Choosing the oracle and the checks for a user's function."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness import engine
from harness.backends.torch import TorchBackend
from harness.frontends import memory
from harness.frontends.arguments import working_dtype
from harness.frontends.choosing import Survey, reference_oracle, stand_in
from harness.frontends.functions import Adapted, adapt_reference, written_by
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of
from harness.model.errors import UsageError, unknown_name
from harness.model.op import Op
from harness.model.settings import CHECKS, Settings
from harness.oracles.catalogue import OpOracle
from harness.oracles.protocol import Oracle


class Random(Exception):
    """The function gives other outputs on each call, and nothing says which are right."""


class UsersFunction(TorchBackend):
    name = "torch"


def settings_for(checks: list[str] | None, skip: list[str], order: int, **options: Any) -> Settings:
    if order not in (1, 2):
        raise UsageError(f"order must be 1 or 2, not {order!r}")
    if checks == []:
        raise UsageError("checks is empty; leave it out to run every check that applies")
    variants = (
        [name for check in CHECKS for name in getattr(engine.check_named(check), "VARIANTS", ())]
        if skip
        else []
    )
    for name in skip:
        if name not in CHECKS and name not in variants:
            raise UsageError(f"skip: {unknown_name('check or variant', name, [*CHECKS, *variants])}")
    left_out = ("torch-gradcheck", "errors", "second-order")
    wanted = [
        *(checks or (each for each in CHECKS if each not in left_out)),
        *["second-order"] * (order == 2),
    ]
    kept = tuple(each for each in dict.fromkeys(wanted) if each not in skip)
    return Settings(kept, named=checks is not None, skip=frozenset(skip), **options)


def task_for(fn: Any, call: Call, reference: Any, settings: Settings, wrt_is_default: bool = False) -> Task:
    """To be called inside a session."""
    appended, reference = _appended(fn, call, reference), adapt_reference(reference, call)
    adapted = Adapted(fn, call, appended[0])
    # A function is no evidence for itself, unless the caller asks for just such a comparison.
    alone = reference is None or (reference is fn and not settings.named)
    theirs = None if alone or isinstance(reference, Op) else Adapted(reference, call, appended[1])
    if wrt_is_default:
        call = call.with_wrt(_differentiable(theirs or adapted, call, reference))
    survey = Survey(adapted, call, watched=alone)
    memory.require_room(
        sum(8 * array.size for array in call.arrays)
        + memory.wide_bytes([each for each in survey.outputs or () if torch.is_tensor(each)])
    )
    if survey.outputs == []:
        raise UsageError(
            "the function returns no tensor; if it writes its result into an argument, name that in `mutates`"
        )
    oracle: Oracle
    if isinstance(reference, Op):
        mixed = len({dtype_of(array).roundoff for array in call.arrays} - {0.0}) > 1
        oracle = OpOracle(reference, None if mixed else working_dtype(call))
    else:
        oracle = reference_oracle(theirs, call) if theirs else stand_in(survey)
    # A function that draws random numbers against a reference that draws none is simply wrong.
    if not oracle.follows and (oracle.random or (alone and survey.random)):
        raise Random("the function" if survey.random else "the reference")
    checks = settings.checks
    if not oracle.independent and "gradient" in checks and "gradcheck" not in (*checks, *settings.skip):
        checks += ("gradcheck",)
    if oracle.independent and not settings.named:
        checks = tuple(each for each in checks if each != "gradcheck")
    dtype = working_dtype(call).name
    name = f"{call.op}-{dtype}-{call.device}"
    return Task(name, "", dtype, call, UsersFunction(), adapted, oracle, replace(settings, checks=checks))


def _appended(fn: Any, call: Call, reference: Any) -> tuple[list[int], list[int]]:
    """The overwritten arguments that count as outputs: of the function, and of the reference."""
    declared = [at for at in call.mutates if at not in call.pinned]
    if not declared or reference is None or reference is fn:
        return declared, declared
    theirs = [] if isinstance(reference, Op) else written_by(adapt_reference(reference, call), call)[0]
    # Against a reference that writes nothing, a function that returns nothing answers in its arguments.
    return theirs if theirs or written_by(fn, call)[1] else declared, theirs


def _differentiable(fn: Adapted, call: Call, reference: Any) -> list[int]:
    """Of all floating inputs, those that may have a gradient: a loss's class weights, for one, may not."""
    if isinstance(reference, Op):
        return list(call.wrt) if reference.differentiable else []

    def works(wrt: list[int]) -> bool:
        own = call.with_arrays([array.copy() for array in call.arrays]).with_wrt(wrt)
        try:
            outputs, pullback, *_ = TorchBackend().forward(fn, own)
            assert pullback is not None
            pullback([np.ones_like(each) if dtype_of(each).inexact else None for each in outputs])
        except Exception as error:
            return "not differentiable" not in str(error) and not (
                "derivative for" in str(error) and "not implemented" in str(error)
            )
        return True

    if len(call.wrt) < 2 or works(list(call.wrt)):
        return list(call.wrt)
    return [at for at in call.wrt if works([at])] or list(call.wrt)
